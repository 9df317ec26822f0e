"""What the release of commit 7c74ebc stored still works.

That release wrote all of `released/`, with stand-ins for sbatch and kubectl. Its paths became @FOLDER@ and @PYTHON@.
"""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
import yaml

from command_line import call
from lost_machines import move_away
from tflaunch.agent import machine
from tflaunch.store.files import try_lock
from tflaunch.store.paths import RunPaths

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def old(light):
    folder = light.home.parent
    for source in filter(Path.is_file, RELEASED.rglob("*")):
        (target := folder / source.relative_to(RELEASED)).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source.read_text().replace("@FOLDER@", str(folder)).replace("@PYTHON@", sys.executable))
    for run in light.home.glob("runs/*"):
        RunPaths(run).create()  # git keeps no empty folder
    (folder / "bin").mkdir()
    light.env["PATH"] = f"{folder / 'bin'}{os.pathsep}{light.env['PATH']}"
    return light


def stand_in(lab, program, answer):
    (path := lab.home.parent / "bin" / program).write_text(f"#!/bin/sh\necho '{answer}'\n")
    path.chmod(0o755)


def test_a_failed_run_is_read_as_before_and_restarts(old):
    before = json.loads((old.home.parent / "status.json").read_text()) | {"sharing": [], "ring_cause": ""}
    before |= dict.fromkeys(("start", "recovery", "shares", "straggler")) | {"args": ["--epochs", "3"]}
    for worker in before["workers"]:
        worker |= dict.fromkeys(("device", "gpu", "gpu_model", "gpu_use", "gpu_memory", "transport"))
    assert json.loads(call(old, "status", "failed", "--json")) == before
    RunPaths(old.home / "runs/failed").summary_cache.unlink()
    assert json.loads(call(old, "status", "failed", "--json")) == before
    assert before["failures"][0]["message"] in call(old, "report", "failed", "-o", "-")
    old.write("mended", "")
    assert "trained with b --epochs 3" in old.run("restart", "failed")
    after = old.status("failed")
    assert (after["state"], after["attempt"], after["seed"], len(after["workers"])) == ("succeeded", 1, 5, 2)


def test_a_sweep_continues_at_its_failed_point(old):
    record = old.home / "sweeps/grid/sweep.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"cores": machine.inspect({}).cores}))
    old.write("mended", "")
    output = old.run("sweep", "--name", "grid", "--python", sys.executable, "--env-grid", "PART=a,b", "job.py")
    assert "continuing the sweep grid" in output and "resuming grid.2" in output and "starting grid" not in output
    assert json.loads(record.with_name("results.json").read_text())["state"] == "succeeded"


def test_a_slurm_job_is_found_and_its_batch_script_knows_its_own(old):
    stand_in(old, "scontrol", "JobName=tflaunch-queued JobState=PENDING Reason=Resources")
    assert "Slurm job 41 waits in the queue: Resources" in call(old, "status", "queued")
    script = old.home / "runs/queued/.tflaunch/batch.sh"
    assert "is not this job's run" in old.run(script, program="sh", env={"SLURM_JOB_ID": "42"}, code=1)


def test_a_kubernetes_job_gets_a_new_watcher(old):
    job = {
        "kind": "Job",
        "metadata": {},
        "spec": {},
        "status": {"conditions": [{"type": "Complete", "status": "True"}]},
    }
    stand_in(old, "kubectl", json.dumps({"items": [job]}))
    assert "pods succeeded" in old.run("wait", "pods")


@pytest.mark.thorough
def test_a_requeued_job_and_a_new_watcher_get_past_the_lock_of_a_lost_machine(old):
    job = {
        "kind": "Job",
        "metadata": {},
        "spec": {},
        "status": {"conditions": [{"type": "Complete", "status": "True"}]},
    }
    stand_in(old, "kubectl", json.dumps({"items": [job]}))
    queued, pods = (RunPaths(old.home / "runs" / name) for name in ("queued", "pods"))
    with open(try_lock(queued.supervisor_lock)), open(try_lock(pods.supervisor_lock)):
        move_away(queued.supervisor_lock, 3600)
        move_away(pods.supervisor_lock, 3600)
        batch = old.start(queued.internal / "batch.sh", program="sh", env={"SLURM_JOB_ID": "42"})
        assert "pods succeeded" in old.run("wait", "pods")
        output = old.finish(batch, 1)
    assert "It is process 77 on node7" in output and "is not this job's run" in output


def test_the_command_of_a_manifest_runs(old):
    *_, job = yaml.safe_load_all((old.home.parent / "manifest.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    program, *words = (
        word.replace("$(JOB_COMPLETION_INDEX)", "0").replace("=/checkpoints", f"={old.project}")
        for word in container["command"] + container["args"]
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"cluster": {"worker": [f"127.0.0.1:{free.getsockname()[1]}"]}}
    output = old.run(
        *words, env={"TF_CONFIG": json.dumps(cluster), "TFLAUNCH_HOME": str(old.home / "pod"), "PART": "a"}
    )
    assert program == "tflaunch" and "trained with a --epochs 3" in output and '"state":"succeeded"' in output
