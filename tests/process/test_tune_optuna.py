"""`tflaunch tune` with Optuna, on objectives without TensorFlow."""

import json
import os
import signal

import optuna
import pytest

from command_line import call
from lab import thorough, until

STUDY = """
    import json, os, random, shutil, sys, time
    import numpy as np, optuna

    who = os.environ["KERASTUNER_TUNER_ID"]
    if os.path.exists("study.db"):
        os.remove("study.db")
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    log = open("out/log.csv", "w")
    print("trial", file=log)

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        with open("began", "a") as file:
            print(json.dumps([trial.number, who, os.getpid(), x, random.random(), np.random.default_rng().random()]), file=file)
        while not os.path.exists(f"go-{trial.number}") and not os.path.exists("go"):
            time.sleep(0.02)
        print(trial.number, file=log)
        return x

    stored = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.db")) if "journal" in sys.argv else "sqlite:///study.db"
    study = optuna.create_study(storage=stored, sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({"x": 0.5})
    study.optimize(objective, n_trials=6)
    print("end", file=log)
    with open("after", "a") as file:
        print(json.dumps([who, [[one.state.name, one.value] for one in study.trials]]), file=file)
"""


def lines(lab, name):
    path = lab.project / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def check_whole_study(lab):
    (who, trials), *more = lines(lab, "after")
    assert who == "chief" and not more
    draws = {(number, *drawn) for number, _, _, *drawn in lines(lab, "began")}
    assert len(draws) == 6 and all(len({one[column] for one in draws}) == 6 for column in range(4))
    assert trials == [["COMPLETE", x] for _, x, _, _ in sorted(draws)] and trials[0][1] == 0.5
    first, *rows, last = (lab.project / "out/log.csv").read_text().split()
    assert (first, sorted(rows), last) == ("trial", list("012345"), "end")
    lab.assert_no_processes()


@pytest.mark.parametrize("storage", ["sqlite", thorough("journal")])
def test_a_killed_searcher_is_replaced_alone_and_its_trial_is_made(light, storage):
    command = light.start("tune", "-n", 2, light.write("study.py", STUDY), storage)
    until(lambda: len(lines(light, "began")) == 2)
    (light.project / "go-0").touch()
    until(lambda: len(lines(light, "began")) == 3)
    _, survivor, victim = sorted(lines(light, "began"))
    os.kill(victim[2], signal.SIGKILL)
    again = until(lambda: lines(light, "began")[3:])[0]
    assert again[:2] == victim[:2] and again[2] != victim[2]
    (light.project / "go").touch()
    output = light.finish(command)
    assert "is replaced, and the other searchers go on" in output and output.count(" finished with value") == 6
    assert {pid for _, who, pid, *_ in lines(light, "began") if who == survivor[1]} == {survivor[2]}
    check_whole_study(light)
    assert light.status()["name"] == "study-1"
    assert {run["state"] for run in json.loads(call(light, "ls", "--json"))} == {"succeeded"}


def test_a_search_goes_on_after_a_killed_chief_and_after_ctrl_c(light):
    (light.project / "go-0").touch()
    command = light.start("tune", "-n", 2, light.write("study.py", STUDY))
    until(lambda: len(lines(light, "began")) == 3)
    assert "study-1 is already running" in call(light, "restart", "study-1", code=2)
    assert "part of a search" in call(light, "scale", "study-1", "--workers", 3, code=2)
    os.kill(light.status("study-1")["workers"][0]["pid"], signal.SIGKILL)
    until(lambda: len(lines(light, "began")) == 5)
    command.send_signal(signal.SIGINT)
    assert "tflaunch restart study-1" in light.finish(command, 130)
    light.assert_no_processes()
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{light.project}/study.db")
    assert [one.state.name for one in study.trials] == ["COMPLETE", "WAITING", "WAITING"]
    assert "`tflaunch restart study-1`" in call(light, "restart", "study-1.1", code=2)

    command = light.start("restart", "--workers", 3)
    until(lambda: len({who for _, who, *_ in lines(light, "began")}) == 3)
    command.kill()
    light.finish(command, -signal.SIGKILL)
    command = light.start("restart", "study-1")
    until(lambda: "starting 2 searchers" in command.stdout.readline())
    (light.project / "go").touch()
    light.finish(command)
    check_whole_study(light)


SHORT = """
    import os, optuna
    def objective(trial):
        {objective}
        return trial.suggest_int("x", 0, 4)
    study = optuna.create_study({options})
    study.optimize(objective, {limits})
    print("after", sorted(one.value for one in study.trials))
"""
ON_DISK = "storage='sqlite:///study.db'"


@pytest.mark.parametrize(
    ("objective", "options", "said"),
    [
        (
            "",
            "",
            'kept in memory, which the searchers cannot share. Give `create_study` a storage, such as storage="sqlite',
        ),
        ("assert trial.number != 1, 'no data'", ON_DISK, "AssertionError: no data"),
        ("", "storage=f'sqlite:///{os.getpid()}.db'", "has opened another Optuna study than the chief's"),
        thorough("os.kill(os.getpid(), 9)", ON_DISK, "no searcher is left. short-1."),
    ],
    ids=["memory", "error", "apart", "always-killed"],
)
def test_a_search_that_cannot_be_made_fails_with_its_cause(light, objective, options, said):
    script = light.write("short.py", SHORT.format(objective=objective, options=options, limits="n_trials=50"))
    output = light.run("tune", "-n", 2, "--max-restarts", 1, script, code=1)
    assert said in output and "after" not in output and light.status("short-1")["state"] == "failed"
    light.assert_no_processes()


def test_a_grid_is_walked_once_and_a_later_search_is_the_chiefs(light):
    options = ON_DISK + ", sampler=optuna.samplers.GridSampler({'x': range(5)})"
    source = SHORT.format(objective="import time; time.sleep(0.2)", options=options, limits="n_trials=None")
    later = (
        "    other = optuna.create_study(); other.optimize(objective, n_trials=2); print('later', len(other.trials))\n"
    )
    output = light.run("tune", "-n", 2, light.write("grid.py", source + later))
    assert "after [0.0, 1.0, 2.0, 3.0, 4.0]" in output and "later 2" in output
    assert "only the script's first search is shared out" in output


def test_a_script_without_a_search_runs_once(light):
    output = light.run("tune", "-n", 2, light.write("plain.py", "print('ran')"))
    assert output.count("ran\n") == 1 and "so it ran once, alone" in output
    assert "sets KERASTUNER_TUNER_ID" in call(light, "tune", "--env", "KERASTUNER_TUNER_ID=x", "plain.py", code=2)
    light.write("cluster.yaml", "slurm: {partition: gpu}")
    assert "Run it inside an allocation" in call(light, "tune", "plain.py", code=2)
