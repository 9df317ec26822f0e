"""Loops under `tflaunch.track`, and training in odd places and with odd values."""

import os
import signal

import pytest

from lab import until
from tflaunch.store import checkpoints

pytestmark = pytest.mark.slow


def saved_steps(lab, fit=0):
    return [position.step for position in checkpoints.scan(lab.folder() / "checkpoints") if position.fit == fit]


def test_only_what_blows_up_stops_checkpoints(lab):
    script = lab.script(
        """
        import tflaunch
        def loop(spoil):
            weight, half = tf.Variable([1.0, -np.inf]), tf.Variable([1.0], dtype=tf.bfloat16)
            state, mean = {"best": float("inf"), "seen": [], "array": np.ones(2, complex)}, keras.metrics.Mean()
            for step in range(tflaunch.track(weight=weight, half=half, state=state, mean=mean), 4):
                state["seen"].append(np.nan)
                mean.update_state(np.nan)
                if step == 2:
                    spoil(weight, half, state)
                tflaunch.progress(loss=1.0, odd=object())
        loop(lambda weight, half, state: weight.assign([np.nan, -np.inf]))
        loop(lambda weight, half, state: half.assign(half / 0))
        loop(lambda weight, half, state: state["array"].fill(np.inf))
        loop(lambda weight, half, state: state.update(huge=10**5000))
        masked = keras.layers.Lambda(lambda x: x)
        masked.mask = masked.add_weight(shape=(2,), initializer=keras.initializers.Constant(-np.inf), trainable=False)
        model = net(masked)
        def spoil(epoch, logs):
            logs["odd"] = np.nan
            if epoch == 2:
                model.optimizer.variables[-1].assign([np.inf])
                model.stop_training = True
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=spoil), keras.callbacks.EarlyStopping("odd", mode="min", patience=9)]
        model.fit(X, Y, batch_size=45, epochs=4, callbacks=callbacks, verbose=0)
        """
    )
    lab.write("cluster.yaml", "checkpoint: {every: 1steps, keep: 99}")
    output = lab.run("up", "-n", 1, script)
    assert [saved_steps(lab, fit) for fit in range(5)] == [[1, 2], [5, 6], [9, 10], [13, 14], [17, 18, 19]]
    assert output.count("has become NaN or infinite") == 4 and "cannot write a checkpoint" in output
    assert not any(position.end for position in checkpoints.scan(lab.folder() / "checkpoints"))


def test_a_stop_after_a_tracked_loop_is_prompt_and_changes_no_result(lab):
    script = lab.script(
        """
        import tflaunch
        total, state = tf.Variable(0.0), {"large": np.zeros(2**18)}
        for step in range(tflaunch.track(total=total, state=state), 99):
            total.assign_add(1)
            state["large"] += 1
            tflaunch.progress(loss=total)
            if step == 9:
                break
        total.assign(total * 2)
        state["large"] *= 2
        open(f"after-{ATTEMPT}-{RANK}", "w").close()
        time.sleep(999 if ATTEMPT < 2 else 0)
        assert total == state["large"][0] == 20 and step == 9
        """
    )

    def wait_for_the_end(attempt):
        until(lambda: len(list(lab.project.glob(f"after-{attempt}-*"))) == 2 and 8 in saved_steps(lab))

    lab.run("up", "-n", 2, "--detach", "--checkpoint-every", "4steps", script)
    wait_for_the_end(0)
    os.kill(lab.status()["workers"][1]["pid"], signal.SIGTERM)
    wait_for_the_end(1)
    lab.run("down")
    assert not any("in time" in notice for notice in lab.status()["notices"])
    lab.run("restart")
    assert [event["step"] for event in lab.events("resumed")] == [8, 8]
    assert [(failure["rank"], failure["kind"]) for failure in lab.status()["failures"]] == [(1, "killed")]


def test_a_fit_in_a_thread_that_outlives_the_script_is_recovered(lab):
    script = lab.script(
        """
        import threading
        def fail_once(epoch, logs):
            assert (RANK, ATTEMPT, epoch) != (1, 1, 3)
        def train():
            keras.utils.set_random_seed(0)
            model, callbacks = net(), [KillAt(5), keras.callbacks.LambdaCallback(on_epoch_end=fail_once)]
            history = model.fit(X, Y, batch_size=12, epochs=np.int64(5), callbacks=callbacks, verbose=0)
            save(history.history["loss"][-1], model.get_weights())
        threading.Thread(target=train).start() if "TFLAUNCH_RANK" in os.environ else train()
        """
    )
    lab.python(script)
    lab.run("up", "-n", 2, "--checkpoint-every", "2steps", script)
    status = lab.status()
    assert [(failure["rank"], failure["kind"]) for failure in status["failures"]] == [(1, "exit"), (1, "exception")]
    assert (status["epochs"], status["total_steps"]) == (5, 20)
    assert lab.gap() < 1e-5 and status["metrics"] == lab.events("epoch")[-1]["metrics"]


def test_a_tracked_loop_that_follows_skipped_ones_keeps_its_own_state(lab):
    script = lab.script(
        """
        import tflaunch
        for rate in (1.0, 10.0):
            if os.path.exists(f"done-{rate}"):
                continue
            total = tf.Variable(0.0)
            for step in range(tflaunch.track(total=total), 4):
                if (rate, step, ATTEMPT) == (10.0, 2, 0):
                    os._exit(9)
                total.assign_add(rate)
                tflaunch.progress()
            print("total", float(total), file=open(f"done-{rate}", "w"))
        """
    )
    lab.run("up", "-n", 1, script)
    assert (lab.project / "done-10.0").read_text() == "total 40.0\n" and lab.status()["resumed_from"] in (5, 6)
