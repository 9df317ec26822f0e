"""A run's folders when they are shared, deleted or damaged, and requests that cross."""

import json
import os
import shutil
import signal

import pytest

from command_line import call
from lab import until
from run_folders import owner, save, start, steps
from tflaunch.store import ownership
from tflaunch.store.paths import RunPaths

SHARED = "name: job\ncheckpoint: {dir: saved}"


def test_a_checkpoint_folder_has_one_owner(light):
    light.write("cluster.yaml", SHARED)
    folder, other = light.project / "saved/job", {"TFLAUNCH_HOME": str(light.home / "other")}
    start(light)
    assert f"started in {light.folder()}" in call(light, "up", "job.py", env=other, code=2)
    worker = {**other, "TF_CONFIG": json.dumps({"cluster": {"worker": ["localhost:1"]}})}
    assert "another run named job" in light.run("worker", "--rank", 0, "job.py", env=worker, code=2)
    shutil.rmtree(light.home / "other")

    folder.rename(light.project / "moved")
    ownership.claim(folder, owner("other"))
    save(folder, 7)
    assert "another run named job" in light.run("wait", code=1)
    for options in ([], ["--fresh"]):
        assert "move or delete that folder" in call(light, "restart", *options, code=2)
    assert steps(folder) == [7]
    shutil.rmtree(folder)
    light.write("go", "")
    light.run("restart")
    assert "another run named job" in call(light, "up", "job.py", env=other, code=2)
    assert not list(light.home.glob("other/runs/*"))


def test_a_bare_down_takes_the_latest_run_after_a_scale(light):
    for name in ("older", "newer"):
        start(light, "--name", name)
    assert "older now has 2 workers" in light.run("scale", "older", "-n", 2)
    assert "newer stopped" in light.run("down")
    assert light.status("older")["state"] == "running"


@pytest.mark.parametrize(
    ("later", "code", "said"), [(["scale", "job-1", "-n", 2], 1, "has asked for 2"), (["down"], 130, "stopped")]
)
def test_an_overridden_scale_returns(light, later, code, said):
    start(light)
    supervisor, requests = light.status()["supervisor_pid"], RunPaths(light.folder()).requests
    os.kill(supervisor, signal.SIGSTOP)
    commands = []
    for words in (["scale", "job-1", "-n", 3], later):
        commands.append(light.start(*words))
        until(lambda: len(list(requests.glob("[0-9]*"))) == len(commands))
    os.kill(supervisor, signal.SIGCONT)
    assert said in light.finish(commands[0], code)
    light.finish(commands[1])


def test_a_run_whose_folder_is_deleted_ends_and_stays_gone(light):
    source = """
        import os, time
        while True:
            if os.path.exists("deleted"):
                os.makedirs(os.environ["TFLAUNCH_RUN_DIR"] + "/results", exist_ok=True)
            time.sleep(0.01)
    """
    watcher = light.start("up", "-n", 2, "--raw", light.write("job.py", source))
    light.wait_for("state", lambda event: event["state"] == "running")
    assert "started with" in watcher.stdout.readline()
    folder, supervisor = light.folder(), light.status()["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    shutil.rmtree(folder)
    light.write("deleted", "")
    until(folder.exists)
    os.kill(supervisor, signal.SIGCONT)
    assert "was deleted" in light.finish(watcher, 1)
    light.assert_no_processes(timeout=60)
    assert os.listdir(folder.parent) == []


def test_a_live_run_mends_its_emptied_journal_and_stops_without_its_settings(light):
    start(light, "-n", 2)
    paths = RunPaths(light.folder())
    for path in (paths.journal, paths.config, paths.env):
        path.write_text("")
    status = light.status()
    assert (status["name"], status["state"], len(status["workers"])) == ("job-1", "running", 2)
    for command in (["scale", "job-1", "-n", 1], ["clean"]):
        assert f"{paths.config} is empty or damaged" in call(light, *command, code=2)
    assert "job-1 stopped" in light.run("down")


def test_damage_is_named_and_costs_no_other_run(light):
    script = light.write("job.py", "print('hello')")
    for name in ("whole", "hurt"):
        light.run("up", "--name", name, script)
    paths = RunPaths(light.home / "runs/hurt")
    paths.journal.write_text("")
    for command in ("status", "wait", "attach", "down", "report"):
        assert f"{paths.journal} is missing, empty or damaged" in call(light, command, code=2)
    listed = call(light, "ls")
    assert "whole" in listed and "state of hurt is not known" in listed and call(light, "logs").endswith("hello\n")
    light.run("restart")
    status = light.status()
    assert [status[key] for key in ("name", "state", "attempt")] == ["hurt", "succeeded", 1]
    call(light, "report")
    save(paths.checkpoints, 3)
    for path in (paths.env, paths.config):
        path.write_text("[]")
        assert f"{path} is empty or damaged" in call(light, "restart", "--fresh", code=2)
    assert steps(paths.checkpoints) == [3] and light.status()["state"] == "succeeded"
