"""Runs of MLflow and W&B are closed when tflaunch ends a script that is not training."""

import textwrap

import pytest

from lab import until
from tracked import FAULTS, mlflow_runs, private_trackers, wandb_runs

pytestmark = pytest.mark.thorough

BEGIN = """
import mlflow, wandb
from tflaunch.worker.core.runtime import run
if run.is_chief or "guarded" not in sys.argv:
    mlflow.start_run()
    wandb.init()
if run.is_chief:
    os.system("touch begun")
while not os.path.exists("begun"):
    time.sleep(0.02)
"""


def script(lab, tmp_path, rest):
    private_trackers(lab, tmp_path)
    return lab.write("script.py", FAULTS + BEGIN + textwrap.dedent(rest))


def states(lab):
    return [run["status"] for run in mlflow_runs(lab.project)], [run["exit"] for run in wandb_runs(lab.project)]


@pytest.mark.parametrize(
    ("rank", "call", "args"), [(0, "refuse('no way')", []), (1, "diverge(1, 'no way')", ["guarded"])]
)
def test_a_run_that_tflaunch_ends_is_failed(light, tmp_path, rank, call, args):
    name = script(light, tmp_path, f"if run.rank == {rank}:\n    run.{call}\nsignal.pause()")
    light.run("up", "-n", 2, name, *args, code=1)
    (failure,) = light.status()["failures"]
    assert failure["rank"] == rank and "no way" in failure["message"]
    assert states(light) == (["FAILED"], [1])
    light.assert_no_processes()


def test_a_stop_outside_training_closes_the_runs_while_the_script_logs(light, tmp_path):
    rest = """
        if run.rank == 1:
            os.system("touch waiting")
        with mlflow.active_run():
            while True:
                wandb.log({"rows": 1})
                mlflow.log_metric("rows", 1)
    """
    up = light.start("up", "-n", 2, script(light, tmp_path, rest))
    until((light.project / "waiting").exists)
    light.run("down")
    up.communicate()
    assert light.status()["state"] == "stopped" and not light.events("failure")
    assert states(light) == (["KILLED"], [255])
    light.assert_no_processes()
