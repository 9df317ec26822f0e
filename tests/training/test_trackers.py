"""One run is one ClearML task, here in its offline mode. `test_recovery` covers the one TensorBoard log."""

import json
import re

from samples import no_network

SCRIPT = """
    import signal
    from clearml import Logger, OutputModel, Task

    task = Task.init("project", "job", auto_resource_monitoring=False, auto_connect_frameworks={"detect_repository": False})
    settings = task.connect({"epochs": 4})
    assert Task.current_task() is task is Task.init("project", "job")
    rank, attempt = (os.environ.get(f"TFLAUNCH_{key}") for key in ("RANK", "ATTEMPT"))

    def report(epoch, logs):
        Logger.current_logger().report_scalar("loss", f"from rank {rank}", logs["loss"], epoch)
        if (attempt, rank, epoch) == ("0", "0", 1):
            os.kill(os.getpid(), signal.SIGTERM)
        if (attempt, rank, epoch) == ("1", "1", 2):
            os.kill(os.getpid(), signal.SIGKILL)

    # Drawn after `Task.init`, which seeds the generators.
    model, noisy = net(), X + np.random.normal(size=X.shape).astype("float32")
    hook = keras.callbacks.LambdaCallback(on_epoch_end=report)
    model.fit(noisy, Y, batch_size=9, epochs=settings["epochs"], callbacks=[hook], verbose=0)
    OutputModel(task=task, name="model")
    save(model.get_weights())
"""


def test_a_scripts_own_task_is_one_task_across_workers_and_restarts(lab, tmp_path):
    lab.env.update(CLEARML_OFFLINE_MODE="1", CLEARML_CACHE_DIR=str(tmp_path / "cache"), HOME=str(tmp_path))
    with no_network(tmp_path / "keras") as env:  # even offline, ClearML looks for a newer version of itself
        lab.run("up", "-n", 2, "--checkpoint-every", "epoch", lab.script(SCRIPT), env=env)
    status = lab.status()
    # A message names the last step that the worker reported, and it may die before it has reported one.
    assert [re.sub(r" at step \d+", "", failure["message"]) for failure in status["failures"]] == [
        "rank 0 on localhost was sent SIGTERM, so all workers saved a checkpoint and left.",
        "rank 1 on localhost was killed by SIGKILL.",
    ]
    (folder,) = (path for path in (tmp_path / "cache/offline").iterdir() if path.is_dir())
    assert status["trackers"] == {"clearml-0": folder.name}
    task = json.loads((folder / "task.json").read_text())
    assert task["name"] == "job" and task["hyperparams"]["General"]["epochs"]["value"] == "4"
    reports = [event for line in (folder / "metrics.jsonl").read_text().splitlines() for event in json.loads(line)]
    assert {(event["variant"], event["iter"]) for event in reports} == {("from rank 0", epoch) for epoch in range(4)}
    assert lab.gap("0", ranks=[1]) == 0
    lab.assert_no_processes()
