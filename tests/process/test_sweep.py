"""`tflaunch sweep`, on scripts without TensorFlow."""

import csv
import json
import signal

import pytest

from command_line import call
from lab import until
from tflaunch.errors import UsageError
from tflaunch.sweep import record

SECRET = "hunter2-is-secret"
SHOW = """
    import json, os, sys
    import helper
    keys = ["TFLAUNCH_WORLD_SIZE", "TF_NUM_INTRAOP_THREADS", "MODE", "TOKEN"]
    if os.environ["TFLAUNCH_RANK"] == "0":
        with open("seen", "a") as file:
            print(json.dumps([*map(os.environ.get, keys), *sys.argv[1:]]), file=file)
    print(f"test_score=-{len(os.environ.get('MODE', ''))}.5")
"""
GATED = """
    import os, time
    part = os.environ["PART"]
    with open("began", "a") as file:
        file.write(part)
    while not os.path.exists(f"go-{part}"):
        time.sleep(0.02)
"""


def lines(lab, name="seen"):
    return [json.loads(line) for line in (lab.project / name).read_text().splitlines()]


def began(lab):
    return (lab.project / "began").read_text() if (lab.project / "began").exists() else ""


def stored(lab, name):
    return json.loads((lab.home / "sweeps" / name / "results.json").read_text())


def test_each_point_is_a_run_with_its_own_settings(light):
    light.write("helper.py", "")
    options = ["-n", "1,2", "--cores", "1", "--env-grid", r"MODE=a\,b,=1+1", "--arg-grid", "lr=-1e-3", "-o", "out"]
    command = ["sweep", *options, "--env", f"TOKEN={SECRET}", light.write("show.py", SHOW), "--json", "x y"]
    output = light.run(*command)
    rest = [SECRET, "--json", "x y", "--lr=-1e-3"]
    assert lines(light) == [[workers, "1", mode, *rest] for workers in "12" for mode in ("a,b", "=1+1")]
    listed = json.loads(call(light, "ls", "--json"))
    assert [run["name"] for run in listed] == [f"show-sweep-1.{number}" for number in (1, 2, 3, 4)]

    result = json.loads((light.project / "out/show-sweep-1.json").read_text())
    times = [run["elapsed"] for run in listed]
    assert {run["seed"] for run in listed} == {result["seed"]}
    assert [point["seconds"] for point in result["points"]] == pytest.approx(times, abs=1e-3)
    assert [point["speedup"] for point in result["points"]] == pytest.approx([times[0] / t for t in times], rel=1e-3)
    assert result["compared_by"] == "seconds" and result["baseline"] == "show-sweep-1.1"
    assert next(point for point in result["points"] if point["run"] == result["fastest"])["seconds"] == pytest.approx(
        min(times), abs=1e-3
    )
    assert f"({result['fastest']})" in output and "against workers=1 cores=1 MODE=a,b lr=-1e-3" in output
    with open(light.project / "out/show-sweep-1.csv", newline="") as file:
        rows = [
            [row[key] for key in ("workers", "env.MODE", "arg.lr", "metric.test_score")] for row in csv.DictReader(file)
        ]
    assert rows[2:] == [["2", "a,b", "-1e-3", "-3.5"], ["2", "'=1+1", "-1e-3", "-4.5"]]

    again = light.start(command[0], "--json", *command[1:], stderr=None)
    assert json.loads(light.finish(again)) == result and len(lines(light)) == 4
    files = [path for path in (*light.home.rglob("*"), *light.project.glob("out/*")) if path.is_file()]
    assert {path.name for path in files if SECRET.encode() in path.read_bytes()} == {"env.json"}
    assert SECRET not in output
    light.assert_no_processes()


def test_old_results_are_never_mixed_with_new_ones(light, monkeypatch):
    light.write("helper.py", "")
    script, same = light.write("show.py", SHOW), ["-n", "1", "--env", "TOKEN=first-secret"]
    light.run("sweep", "--name", "mine", *same, script)
    other = ["-n", "1,2", "--no-guard", "--env", "TOKEN=other-secret", script, "--more"]
    output = call(light, "sweep", "--name", "mine", *other, code=2)
    assert "began: the script's arguments, the grid, the setting guard, the variable TOKEN." in output
    assert "secret" not in output
    assert "show-sweep-1.1" in call(light, "sweep", "--dry-run", "--new", *same, script)

    light.write("helper.py", "EDITED = True")
    assert "began: helper.py." in call(light, "sweep", "--name", "mine", *same, script, code=2)
    assert "differs from mine in: helper.py" in light.run("sweep", *same, script)
    assert stored(light, "show-sweep-1")["state"] == "succeeded" and len(lines(light)) == 2

    state = light.home / "sweeps/mine/sweep.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format": 2}))
    monkeypatch.setenv("TFLAUNCH_HOME", str(light.home))
    with pytest.raises(UsageError, match="newer tflaunch"):
        record.load("mine")
    state.write_text("[")
    with pytest.raises(UsageError, match="is empty or damaged"):
        record.load("mine")


def test_an_edit_during_a_sweep_ends_it_before_the_next_point(light):
    script = light.write("edits.py", "open(__file__, 'a').write('# edited\\n')\n")
    assert "edits.py changed during the sweep" in light.run("sweep", "--env-grid", "A=1,2", script, code=2)
    assert [point["state"] for point in stored(light, "edits-sweep-1")["points"]] == ["succeeded", "pending"]


def test_a_failed_point_shows_its_cause_and_the_rest_go_on(light):
    source = """
        import os
        if os.environ["PART"] == "bad" and not os.path.exists("mended"):
            raise ValueError("=no data for " + os.environ["TOKEN"])
        if os.environ["PART"] == "shaky" and os.environ["TFLAUNCH_ATTEMPT"] == "0":
            os.kill(os.getpid(), 9)
    """
    options = ["--env-grid", "PART=bad,shaky", "--env", f"TOKEN={SECRET}", "--max-restarts", 1]
    command = ["sweep", *options, light.write("fails.py", source)]
    output = light.run(*command, code=1)
    result = stored(light, "fails-sweep-1")
    bad, shaky = result["points"]
    assert (bad["state"], bad["speedup"]) == ("failed", None) and "ValueError: =no data for ***" in bad["cause"]
    assert (shaky["state"], shaky["speedup"], shaky["warnings"]) == ("succeeded", 1, ["its time includes 1 restart"])
    assert result["fastest"] == "fails-sweep-1.2" and f"fails-sweep-1.1: {bad['cause']}" in output
    (light.project / "mended").touch()
    assert "resuming fails-sweep-1.1" in light.run(*command)


def test_a_sweep_continues_after_ctrl_c_and_after_a_kill(light):
    command = ["sweep", "--env-grid", "PART=a,b,c", light.write("gated.py", GATED)]
    (light.project / "go-a").touch()
    first = light.start(*command)
    until(lambda: began(light) == "ab")
    assert "gated-sweep-1 is already running" in call(light, *command, code=2)
    first.send_signal(signal.SIGINT)
    assert "type the same command again" in light.finish(first, 130)
    assert [point["state"] for point in stored(light, "gated-sweep-1")["points"]] == ["succeeded", "stopped", "pending"]
    light.assert_no_processes()

    second = light.start(*command)
    until(lambda: began(light) == "abb")
    second.kill()
    light.finish(second, -signal.SIGKILL)
    third = light.start(*command)
    assert "continuing the sweep gated-sweep-1" in third.stdout.readline()
    assert "waiting for gated-sweep-1.2" in third.stdout.readline()
    third.send_signal(signal.SIGHUP)
    (light.project / "go-b").touch()
    until(lambda: began(light) == "abbc")
    light.run("down")
    light.finish(third, 130)
    assert [point["state"] for point in stored(light, "gated-sweep-1")["points"]] == [
        "succeeded",
        "succeeded",
        "stopped",
    ]
    light.assert_no_processes()
