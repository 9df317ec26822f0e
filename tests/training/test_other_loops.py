"""Loops other than Keras 3's fit: custom ones, those under `tflaunch.track`, and tf-keras's."""

import os
import signal

import pytest

from lab import thorough, until
from tflaunch.store import checkpoints

UP = ("up", "-n", 2, "--max-restarts", 0)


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


@pytest.mark.thorough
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


CUSTOM_LOOP = """
    import tflaunch
    keras.utils.set_random_seed(0)
    strategy = tf.distribute.get_strategy()
    with strategy.scope():
        model, optimizer, mean = net(), keras.optimizers.Adam(0.01), keras.metrics.Mean()
    batches = list(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8, True)))

    def step(x, y):
        with tf.GradientTape() as tape:
            losses = keras.losses.mean_squared_error(y, model(x, training=True))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=8)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        mean.update_state(losses)
        return loss

    distributed = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(step, args=batch), axis=None))
    losses = []
"""


def test_a_custom_loop_keeps_its_mathematics_and_can_opt_in_to_checkpoints(lab):
    plain = """
    losses = [distributed(batches[number % 5]) for number in range(20)]
    save(model.get_weights(), losses)
    assert abs(mean.result() - np.mean(losses)) < 1e-5
    """
    tracked = """
    for number in range(tflaunch.track(model=model, optimizer=optimizer, losses=losses), 20):
        losses.append(float(distributed(batches[number % 5])))
        tflaunch.progress(loss=losses[-1])
        if (RANK, ATTEMPT, number) == (1, 0, 13):
            os._exit(9)
    save(model.get_weights(), losses)
    """
    lab.python(lab.script(CUSTOM_LOOP + tracked))
    assert "no automatic checkpoints" not in lab.run("up", "-n", 2, "--checkpoint-every", "4steps", "script.py")
    assert lab.gap() < 1e-5 and lab.status()["resumed_from"] in (8, 12)
    assert lab.run(*UP, lab.script(CUSTOM_LOOP + plain)).count("no automatic checkpoints") == 1
    assert lab.gap() < 1e-5 and lab.status()["step"] == 20


@pytest.mark.parametrize(
    ("top", "module"),
    [("", "import tf_keras as k"), thorough("import os; os.environ['TF_USE_LEGACY_KERAS'] = '1'", "k = tf.keras")],
)
def test_tf_keras_runs_under_the_strategy_with_checkpoints(lab, top, module):
    script = lab.script(
        f"""
        {module}
        k.backend.clear_session()
        model = k.Sequential([k.layers.Dense(4, input_shape=(4,)), k.layers.BatchNormalization(), k.layers.Dense(1)])
        model.compile("adam", "mse")
        assert model.distribute_strategy.num_replicas_in_sync == 2
        kill = k.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: (RANK, ATTEMPT, epoch) == (1, 0, 3) and os._exit(9))
        history = model.fit(X, Y, batch_size=9, epochs=5, callbacks=[kill], verbose=2)
        assert len(history.history["loss"]) == 5 and model.optimizer.iterations == 25
        model.save("model.h5")
        k.models.load_model("model.h5")
        """,
        top=top,
    )
    output = lab.run("up", "-n", 2, "--max-restarts", 1, "--checkpoint-every", "epoch", script)
    assert output.count("which is not exact") == output.count("Epoch 1/5") == 1
