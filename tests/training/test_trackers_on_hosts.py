"""MLflow and W&B with workers on two SSH hosts, each of which has a disk of its own."""

import json
import sysconfig
from pathlib import Path

import pytest

from tracked import FAULTS, mlflow_runs, private_trackers, wandb_runs

BOTH = """
    import mlflow, mlflow.keras, wandb
    from wandb.integration.keras import WandbMetricsLogger
    keras.utils.set_random_seed(0)
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.set_experiment("trial")
    wandb.init(project="trial", config={"epochs": 4})
    with mlflow.start_run():
        hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: reach(f"epoch-{epoch}"))
        callbacks = [mlflow.keras.MlflowCallback(), WandbMetricsLogger(), hook]
        net().fit(X, Y, batch_size=9, epochs=wandb.config.epochs, callbacks=callbacks, verbose=0)
        mlflow.log_dict({"done": True}, "done.json")
    assert len(mlflow.search_runs(output_format="list")) == 1
"""


def install(hosts, *prefixes):
    """What the trackers need of the packages that the hosts lack."""
    (packages,) = hosts.python.parents[1].glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if package.name.lower().startswith(prefixes):
            (packages / package.name).symlink_to(package)


@pytest.mark.thorough
def test_a_kill_leaves_one_run_in_each_tracker_and_both_come_back(lab, hosts, tmp_path):
    private_trackers(lab, tmp_path)
    install(hosts, "yaml", "pydantic", "platformdirs")
    env = {key: value for key, value in lab.env.items() if key.startswith(("MLFLOW_", "WANDB_"))}
    spec = hosts.spec("h1", "h2", env={**env, "FAULTS": "kill:0:1:epoch-2"})
    lab.write("cluster.yaml", json.dumps(spec))
    output = lab.run("up", "--checkpoint-every", "epoch", lab.script(BOTH, top=FAULTS))
    assert lab.status()["restarts"] == 1 and "could not get the chief's answer to `search_runs`" in output

    outputs = lab.folder() / "outputs"
    (run,) = mlflow_runs(outputs)
    assert run["status"] == "FINISHED" and [step for step, _ in run["metrics"]["loss"]] == [0, 1, 2, 3]
    assert "done.json" in run["artifacts"]
    listing = "import mlflow; print(*(run.info.run_id for run in mlflow.MlflowClient().search_runs(['1'])))"
    assert run["id"] in lab.python("-c", listing, cwd=outputs)
    (run,) = wandb_runs(outputs)
    assert run["exit"] == 0 and [row["epoch/epoch"] for row in run["rows"]] == [0, 1, 2, 3]
    assert not [path for name in ("mlflow.db", "mlruns", "wandb") for path in hosts.disk("h2").rglob(name)]
    assert not hosts.strays("h1") and not hosts.strays("h2")
