"""The commands and the process model, with scripts that need no TensorFlow."""

import json
import os
import signal
import stat
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from lab import is_alive, thorough, until

SLEEPER = """
    import os, subprocess, time
    subprocess.Popen(["sleep", "1000"])
    print("rank", os.environ["TFLAUNCH_RANK"], "is up")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def start_sleepers(lab, *options):
    watcher = lab.start("up", "-n", 2, *options, lab.write("sleeper.py", SLEEPER))
    until(lambda: sum("is up" in path.read_text() for path in lab.home.glob("runs/*/logs/*/*.log")) == 2)
    lab.wait_for("state", lambda event: event["state"] == "running")
    return watcher


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_a_script_sees_what_it_would_under_python(light, options):
    light.write("code/neighbour.py", "VALUE = 7")
    script = light.write(
        "code/show.py",
        """
        import json, os, sys, neighbour
        keys = ["TF_CONFIG", "TFLAUNCH_WORLD_SIZE", "TFLAUNCH_ATTEMPT", "TFLAUNCH_RUN_DIR", "MPLBACKEND", "GIVEN"]
        seen = {key: os.environ[key] for key in keys}
        seen.update(name=__name__, argv=sys.argv, path=sys.path[0], stdin=sys.stdin.read(), loaded="tflaunch" in sys.modules)
        json.dump(seen, open(f"seen-{os.environ['TFLAUNCH_RANK']}.json", "w"))
        """,
    )
    args = ["--workers", "9", "--", "a b", "$(x)\n", "--help"]
    light.run("up", "-n", 2, "--env", "GIVEN=a=b", *options, script, *args)
    for rank in (0, 1):
        seen = json.loads((light.project / f"seen-{rank}.json").read_text())
        config = json.loads(seen.pop("TF_CONFIG"))
        assert config["task"] == {"type": "worker", "index": rank}
        assert len(set(config["cluster"]["worker"])) == 2
        assert seen == {
            "TFLAUNCH_WORLD_SIZE": "2",
            "TFLAUNCH_ATTEMPT": "0",
            "TFLAUNCH_RUN_DIR": light.status()["dir"],
            "MPLBACKEND": "Agg",
            "GIVEN": "a=b",
            "name": "__main__",
            "argv": [script, *args],
            "path": str(light.project / "code"),
            "stdin": "",
            "loaded": not options,
        }
    light.assert_no_processes()


def test_only_the_chief_is_shown_and_logs_have_everyone(light):
    script = light.write("talk.py", "import os; print('[bold]hello from', os.environ['TFLAUNCH_RANK'])")
    output = light.run("up", "-n", 3, script)
    assert output.count("hello from") == output.count("[bold]hello from 0") == 1
    assert light.run("logs").count("hello from") == 3
    assert light.run("logs", "talk-1", "--rank", 2, "--attempt", 0, "--follow") == "[bold]hello from 2\n"
    assert "ranks 0 to 2" in light.run("logs", "--rank", 3, code=2)


def test_status_of_a_detached_run_and_its_end(light):
    light.run("up", "-n", 2, "--detach", "--name", "nap", light.write("sleeper.py", SLEEPER))
    status = light.status("nap")
    assert (status["state"], status["attempt"], status["restarts"], status["failures"]) == ("running", 0, 0, [])
    assert [(worker["rank"], worker["host"], worker["state"]) for worker in status["workers"]] == [
        (0, "localhost", "running"),
        (1, "localhost", "running"),
    ]
    assert all(is_alive(pid) for pid in [status["supervisor_pid"], *(worker["pid"] for worker in status["workers"])])
    assert "tflaunch restart nap" in light.run("up", "--name", "nap", "sleeper.py", code=2)
    assert "already running" in light.run("restart", "nap", code=2)
    watchers = [light.start("wait"), light.start("attach")]
    light.write("go", "")
    assert all("succeeded" in light.finish(watcher) for watcher in watchers)
    assert [run["name"] for run in json.loads(light.run("ls", "--json"))] == ["nap"]
    assert "--fresh" in light.run("restart", code=2)
    assert 'Did you mean "nap"' in light.run("status", "napp", code=2)
    light.assert_no_processes()


@pytest.mark.parametrize("how", ["down", signal.SIGINT, thorough(signal.SIGTERM)])
def test_a_stop_leaves_no_process(light, how):
    watcher = start_sleepers(light)
    light.run("down") if how == "down" else watcher.send_signal(how)
    light.finish(watcher, code=130)
    light.assert_no_processes()
    assert (light.status()["state"], light.status()["failures"]) == ("stopped", [])
    light.run("wait", code=130)


def test_a_raw_worker_that_ignores_sigterm_is_stopped(light):
    script = light.write(
        "deaf.py", "import signal, time; signal.signal(15, signal.SIG_IGN); open('up', 'w'); time.sleep(999)"
    )
    light.run("up", "--raw", "--detach", script)
    until((light.project / "up").exists)
    light.run("down")
    light.assert_no_processes()


def test_a_hangup_detaches(light):
    watcher = start_sleepers(light)
    watcher.send_signal(signal.SIGHUP)
    light.finish(watcher)
    assert light.status()["state"] == "running"
    light.write("go", "")
    light.run("wait")


def test_no_worker_outlives_a_killed_supervisor(light):
    watcher = start_sleepers(light)
    status = light.status()
    os.kill(status["workers"][1]["pid"], signal.SIGSTOP)
    os.kill(status["supervisor_pid"], signal.SIGKILL)
    assert "supervisor was killed" in light.finish(watcher, code=1)
    light.assert_no_processes()
    light.write("go", "")
    light.run("restart")
    assert (light.status()["state"], light.status()["attempt"]) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("level", "number", "kind"), [(1, 9, "killed"), (2, 9, "host_lost"), (2, signal.SIGSTOP, "host_lost")]
)
def test_a_lost_fork_server_or_agent_is_replaced(light, level, number, kind):
    watcher = start_sleepers(light)
    old = [worker["pid"] for worker in light.status()["workers"]]
    psutil.Process(old[0]).parents()[level - 1].send_signal(number)
    light.wait_for("worker", lambda event: event.get("pid") not in (None, *old))
    assert not any(map(is_alive, old))
    light.write("go", "")
    light.finish(watcher)
    assert [failure["kind"] for failure in light.status()["failures"]] == [kind]
    light.assert_no_processes()


def test_two_restarts_at_once_start_one_run(light):
    start_sleepers(light)
    light.run("down")
    both = [light.start("restart", "--detach") for _ in range(2)]
    assert sorted(process.wait() for process in both) == [0, 2]
    assert len(light.events("supervisor")) == 2


def test_runs_started_together_do_not_collide(light):
    script = light.write("ports.py", "import os; print(os.environ['TF_CONFIG'])")
    outputs = [light.finish(process) for process in [light.start("up", "-n", 2, script) for _ in range(4)]]
    assert sorted(run["name"] for run in json.loads(light.run("ls", "--json"))) == [f"ports-{n}" for n in range(1, 5)]
    assert all("succeeded" in output for output in outputs)


def test_restarts_stop_at_the_budget(light):
    script = light.write("die.py", "import os; os.environ['TFLAUNCH_RANK'] == '1' and os.kill(os.getpid(), 9)")
    assert "--max-restarts 1" in light.run("up", "-n", 2, "--max-restarts", 1, script, code=1)
    assert [(f["attempt"], f["rank"], f["kind"]) for f in light.status()["failures"]] == [
        (0, 1, "killed"),
        (1, 1, "killed"),
    ]
    light.assert_no_processes()


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_the_same_error_is_shown_once_and_not_retried_for_ever(light, options):
    output = light.run("up", "-n", 2, *options, light.write("bad.py", "raise ValueError('no ' + 'good')"), code=1)
    assert output.count("Traceback") == 1 and "ValueError: no good" in output
    assert [failure["kind"] for failure in light.status()["failures"]] == ["exception"] * 3


def test_automatic_restarts_run_the_code_as_launched(light):
    light.write("helper.py", "WORD = 'old'")
    script = light.write(
        "edit.py",
        """
        import os, helper
        print("running", helper.WORD)
        if os.environ["TFLAUNCH_ATTEMPT"] == "0":
            open("helper.py", "w").write("WORD = 'new'")
            open("edit.py", "w").write("import helper; print('edited', helper.WORD)")
        raise SystemExit(3)
        """,
    )
    assert light.run("up", "--max-restarts", 1, script, code=1).count("running old") == 2
    assert "edited new" in light.run("restart")


def test_a_raw_run_stops_when_its_script_changes(light):
    script = light.write("edit.py", "open('edit.py', 'w').write('pass'); raise SystemExit(3)")
    assert "has changed" in light.run("up", "--raw", script, code=1)


def test_workers_run_under_the_users_python(light, tmp_path):
    venv.create(tmp_path / "theirs")
    python = tmp_path / "theirs/bin/python"
    output = light.run("up", "--python", python, light.write("needs.py", "import typer"), code=1)
    assert "No module named 'typer'" in output and str(python) in output
    assert len(light.status()["failures"]) == 1
    script = light.write("where.py", "import sys; print('under', sys.prefix)")
    light.env["VIRTUAL_ENV"] = str(tmp_path / "theirs")
    assert f"under {sys.prefix}" in light.run("up", script)
    next((tmp_path / "theirs").glob("lib/*/site-packages")).joinpath("tensorflow.py").touch()
    assert f"under {tmp_path / 'theirs'}" in light.run("up", script)


def test_cores_and_gpus_are_divided(light):
    script = light.write(
        "share.py",
        """
        import os
        print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["TF_NUM_INTRAOP_THREADS"], os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
        """,
    )
    light.run("up", "--gpus", "2,3", "--cores", 1, script)
    assert [light.run("logs", "--attempt", 0, "--rank", rank) for rank in (0, 1)] == ["2 1 true\n", "3 1 true\n"]


def test_secrets_stay_in_one_private_file(light):
    light.env["TOKEN"] = secret = "s3cret-value-1234"
    script = light.write("leak.py", "import os; raise RuntimeError(os.environ['TOKEN'])")
    assert secret not in light.run("up", "--dry-run", "--env", "TOKEN", script)
    assert secret not in light.run("up", "--env", "TOKEN", "--max-restarts", 0, script, code=1)
    del light.env["TOKEN"]
    assert "RuntimeError: ***" in light.run("restart", code=1)
    folder = light.folder()
    holders = [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert [path.name for path in holders] == ["env.json"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (holders[0], folder)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "cannot read the script missing.py"),
        (["broken.py"], "broken.py:2"),
        (["--workers", "0", "ok.py"], "--workers"),
        (["--hang-timeout", "soon", "ok.py"], "--hang-timeout"),
        (["--checkpoint-every", "often", "ok.py"], "--checkpoint-every"),
        (["--name", "../up", "ok.py"], "--name"),
        (["--env", "NOT_SET_HERE", "ok.py"], "nothing to forward"),
        (["--env", "TF_CONFIG=1", "ok.py"], "TF_CONFIG"),
        (["--python", "/no/python", "ok.py"], "--python"),
        (["--input", "mine", "ok.py"], "--input"),
        (["-c", "typo.yaml", "ok.py"], 'typo.yaml:1: unknown key "worker"'),
    ],
)
def test_bad_usage_starts_nothing(light, args, message):
    for name, source in {"ok.py": "", "broken.py": "x = 1\ndef (", "typo.yaml": "worker: 2"}.items():
        light.write(name, source)
    output = light.run("up", *args, code=2)
    assert message in output and "Traceback" not in output
    assert not light.home.exists()


def test_a_flag_beats_the_spec_in_a_dry_run(light):
    light.write("cluster.yaml", "workers: 3")
    script = light.write("ok.py", "")
    assert light.run("up", "--dry-run", script).count("TF_CONFIG=") == 3
    assert light.run("up", "--dry-run", "-n", 2, script).count("TF_CONFIG=") == 2
    assert not light.home.exists()


def test_quick_commands_import_nothing_heavy(light):
    light.run("up", light.write("ok.py", ""))
    for args in (["--help"], ["--version"], ["status"], ["status", "--json"]):
        imports = light.python("-X", "importtime", "-m", "tflaunch", *args)
        assert "tflaunch.cli" in imports
        assert not any(heavy in imports for heavy in ("tensorflow", "keras\n", "numpy"))


def test_the_shell_completes_run_names(light):
    light.run("up", "--name", "alpha", light.write("ok.py", ""))
    light.env.update(_TFLAUNCH_COMPLETE="complete_bash", COMP_WORDS="tflaunch status al", COMP_CWORD="2")
    assert light.run().split() == ["alpha"]


def test_a_flood_of_output_does_not_pass_through_the_supervisor(light):
    script = light.write(
        "flood.py",
        """
        import os, sys, time
        for _ in range(256):
            sys.stdout.write("x" * 2**20)
        open("flooded", "w")
        while not os.path.exists("go"):
            time.sleep(0.02)
        """,
    )
    watcher = light.start("up", script, stdout=subprocess.DEVNULL)
    until((light.project / "flooded").exists)
    assert max(process.memory_info().rss for process in light.processes()) < 150 * 2**20
    light.write("go", "")
    assert watcher.wait() == 0
    log = Path(light.status()["dir"], "logs/attempt-0/rank-0.log")
    assert log.stat().st_size == 2**28
    log.unlink()
