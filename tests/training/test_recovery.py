"""Real workers under real failures. The result must equal that of an undisturbed run, bit for bit."""

import os
import re
import signal
from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

from lab import largest_gap, need, thorough, until
from tflaunch.store import checkpoints

EVERY = ("--checkpoint-every", "3steps")


def assert_same(lab, undisturbed, ranks=(0, 1), tolerance=0):
    for rank in ranks:
        assert largest_gap(lab.project / f"result-{rank}.npz", undisturbed / "result-0.npz") <= tolerance
    logged = Counter(
        event.step
        for path in lab.project.glob("board/train/events.*")
        for event in map(Event.FromString, RawEventFileLoader(str(path)).Load())
        for value in event.summary.value
        if value.tag == "epoch_loss"
    )
    assert logged == Counter(range(8))
    lab.assert_no_processes()


def failures(lab):
    return [(failure["rank"], failure["kind"]) for failure in lab.status()["failures"]]


def hold(lab, *options, at=25):
    """Start a run and let it reach a step in mid-epoch, where it waits for the file `go`."""
    watcher = lab.start("up", "-n", 2, *options, lab.copy("trainer.py"), f"0:*:{at}:hold")
    until((lab.project / "holding-0").exists)
    return watcher


def stop_held(lab, request):
    """A stop needs the end of a step, so let the workers go on once they have heard of it."""
    process = request()
    lab.wait_for("notice", lambda event: event["level"] == "info")
    lab.wait_for_beats()
    lab.write("go", "")
    return process


@pytest.mark.parametrize("rank", [thorough(0), 1])
def test_a_killed_worker_costs_nothing_and_every_start_is_warm(lab, undisturbed, rank):
    watcher = hold(lab, *EVERY)
    lab.wait_for("checkpoint", lambda event: event["step"] == 24)
    os.kill(lab.status()["workers"][rank]["pid"], signal.SIGKILL)
    output = lab.finish(watcher)
    assert failures(lab) == [(rank, "killed")]
    assert [event["step"] for event in lab.events("resumed")] == [24]
    assert output.count("Epoch 1/8") == output.count("the script is done") == 1
    assert len(checkpoints.scan(lab.folder() / "checkpoints")) == 3
    logs = list(lab.folder().glob("logs/attempt-*/rank-*.log"))
    starts = [line for log in logs for line in re.findall("^start: .*", log.read_text(), re.MULTILINE)]
    assert len(starts) == len(logs) == 4, "no script was started again cold"
    assert len(set(starts)) == 1 and "warm" in starts[0], "one server, with TensorFlow loaded, forked them all"
    assert_same(lab, undisturbed)


def survive(lab, undisturbed, faults, *more):
    """One fault in each attempt. Returns how each attempt resumed."""
    plan = [f"{attempt}:{fault}" for attempt, fault in enumerate(faults)]
    output = lab.run("up", "-n", 2, "--hang-timeout", "10s", *EVERY, lab.copy("trainer.py"), *plan, *more)
    assert failures(lab) == [(int(fault[0]), kind) for fault, kind in faults.items()]
    assert "ollective" not in output
    assert_same(lab, undisturbed)
    return {event["attempt"]: event for event in lab.events("resumed")}


def test_every_kind_of_failure_is_named_and_survived_and_slow_is_not_hung(lab, undisturbed):
    faults = {
        "1:start:raise": "exception",
        "0:1:segv": "killed",
        "1:10:oom": "oom",
        "1:14:exit": "exit",
        "1:44:freeze": "hang",
        "1:55:hang": "hang",
        "0:66:term": "killed",
        "0:end:kill": "killed",
    }
    resumed = survive(lab, undisturbed, faults, "1:1:start:slow", "8:0:end:slow")
    assert " in reach" in lab.status()["failures"][4]["detail"], "the stack is that of the moment when it froze"
    assert "stuck_in_python" in lab.status()["failures"][5]["detail"]
    assert resumed[7]["step"] in (67, 68), "SIGTERM loses no step"
    assert resumed[8]["finished"]


@pytest.mark.thorough
def test_failures_at_other_moments_are_named_and_survived(lab, undisturbed):
    faults = {
        "0:20:vanish": "exit",
        "1:validation:kill": "killed",
        "0:epoch_end:raise": "exception",
        "1:80:kill": "killed",
    }
    survive(lab, undisturbed, faults)


def test_restart_continues_a_mended_script(lab, undisturbed):
    source = (lab.project / lab.copy("trainer.py")).read_text()
    broken = "reach(self.steps); assert self.steps < 35 or RANK == '0', 'broken'"
    lab.write("trainer.py", source.replace("reach(self.steps)", broken))
    watcher = lab.start("up", "-n", 2, *EVERY, "trainer.py", "0:1:34:hold")
    lab.wait_for("checkpoint", lambda event: event["step"] == 33)
    lab.write("go", "")
    output = lab.finish(watcher, code=1)
    assert output.count("Traceback") == 1 and "ollective" not in output
    assert failures(lab) == [(1, "exception")] * 3
    lab.assert_no_processes()
    lab.write("trainer.py", source.replace("Dense(12", "Dense(13"))
    assert "no longer fits the model: sequential/dense/kernel" in lab.run("restart", code=1)
    lab.write("trainer.py", source)
    assert "Epoch 1/8" not in lab.run("restart")
    assert lab.events("resumed")[-1]["step"] == 33
    assert_same(lab, undisturbed)


def test_ctrl_c_loses_no_step_and_another_size_continues(lab, undisturbed):
    watcher = hold(lab, "--checkpoint-every", "1h")
    stop_held(lab, lambda: watcher.send_signal(signal.SIGINT))
    lab.finish(watcher, code=130)
    lab.assert_no_processes()
    status = lab.status()
    assert status["checkpoint_step"] == status["step"] == 26
    lab.run("restart", "--workers", 1)
    assert_same(lab, undisturbed, ranks=[0], tolerance=1e-5)


@pytest.mark.thorough
def test_scale_loses_no_step(lab, undisturbed):
    watcher = hold(lab, "--name", "grow", "--checkpoint-every", "1h")
    lab.finish(stop_held(lab, lambda: lab.start("scale", "grow", "--workers", 3)))
    lab.finish(watcher)
    assert ([event["step"] for event in lab.events("resumed")], lab.status()["restarts"]) == ([26], 0)
    assert_same(lab, undisturbed, ranks=[0, 1, 2], tolerance=1e-5)


def test_damaged_checkpoints_are_skipped_and_never_silently(lab, undisturbed):
    watcher = hold(lab, *EVERY)
    lab.wait_for("checkpoint", lambda event: event["step"] == 24)
    os.kill(lab.status()["supervisor_pid"], signal.SIGKILL)
    lab.finish(watcher, code=1)
    lab.assert_no_processes()
    folder = lab.folder() / "checkpoints"
    arrays = [folder / p.name / checkpoints.read_manifest(folder / p.name)["arrays"] for p in checkpoints.scan(folder)]
    intact = arrays[0].read_bytes()
    for path in arrays:
        path.write_bytes(path.read_bytes()[::-1])
    assert "--fresh" in lab.run("restart", code=1)
    arrays[0].write_bytes(intact)
    assert "skipped the damaged checkpoint step-000000024" in lab.run("restart")
    assert [event["step"] for event in lab.events("resumed")] == [18]
    assert_same(lab, undisturbed)


def test_nan_and_a_full_disk_leave_the_last_good_checkpoint(lab):
    need(os.geteuid() == 0, "root, to mount a small disk")
    script = lab.script(
        """
        import contextlib, glob, shutil
        class Meddle(keras.callbacks.Callback):
            unsaved = object()
            def on_epoch_begin(self, epoch, logs=None):
                self.helper = Meddle.unsaved
                if epoch == 2 and RANK == 0:
                    while not glob.glob("disk/*/step-000000004*"):
                        time.sleep(0.01)
                    with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as file:
                        while file.write(bytes(4096)):
                            pass
                if epoch == 4:
                    self.model.set_weights([weight * np.nan for weight in self.model.get_weights()])
        net().fit(X, Y, epochs=6, callbacks=[Meddle()], verbose=0)
        print("kept:", max(os.listdir(glob.glob("disk/script-1")[0])))
        """
    )
    lab.write("cluster.yaml", "checkpoint: {dir: disk, every: epoch}")
    lab.prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mkdir disk && mount -t tmpfs -o size=1m none disk && exec "$@"',
        "sh",
    ]
    output = lab.run("up", "-n", 2, script)
    assert "kept: step-000000004" in output
    assert [output.count(said) for said in ("No space left", "loss is NaN", "Meddle.helper")] == [1, 1, 1]
