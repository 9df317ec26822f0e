"""Scripts as people write them, unchanged."""

import numpy as np
import pytest

UP = ("up", "-n", 2, "--max-restarts", 0)


@pytest.mark.parametrize("level", ['"3"', "str(3)"])
def test_settings_on_a_scripts_first_lines_hold(lab, level):
    top = f"""
        import os
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = {level}
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ["TF_CONFIG"] = "{{}}"
        print("first lines")
    """
    script = lab.script(
        """
        tf.config.threading.set_intra_op_parallelism_threads(3)
        tf.config.set_visible_devices([], "GPU")
        model = net()
        model.fit(X, Y, verbose=0)
        keras.backend.clear_session()
        strategy = tf.distribute.get_strategy()
        assert isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and model.distribute_strategy is strategy
        assert (strategy.num_replicas_in_sync, tf.config.threading.get_intra_op_parallelism_threads()) == (2, 3)
        """,
        top=top,
    )
    lab.env.update(http_proxy="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9", grpc_proxy="http://127.0.0.1:9")
    lab.run(*UP, script)
    log = lab.run("logs", "--rank", 0)
    assert "grpc_server_lib" not in log
    # A literal setting is foreseen. Any other sends the worker back to a cold start.
    assert log.count("first lines") == (1 if level == '"3"' else 2)


def test_side_effects_and_files(lab):
    script = lab.script(
        """
        import datetime, glob, matplotlib.pyplot as plt
        missing = not os.path.exists("out")
        net().fit(X, Y, verbose=0)  # all have looked before any makes it
        if missing:
            os.makedirs("out")
        logs = "logs/" + datetime.datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        os.makedirs(logs)

        class KeepTwo(keras.callbacks.ModelCheckpoint):
            saved = ()
            def on_epoch_end(self, epoch, logs=None):
                super().on_epoch_end(epoch, logs)
                self.saved += (self.filepath.format(epoch=epoch + 1),)
                if len(self.saved) > 2:
                    os.remove(self.saved[-3])

        class Counted(keras.layers.Layer):
            def save_own_variables(self, store):
                print("saved by this worker")

        writers = [
            KeepTwo("out/{epoch}.weights.h5", save_weights_only=True),
            keras.callbacks.ModelCheckpoint(logs + "/best.keras", monitor="loss", save_best_only=True),
            keras.callbacks.CSVLogger(logs + "/log.csv"),
            keras.callbacks.TensorBoard(logs, histogram_freq=1),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: RANK == 0 and model.predict(X, verbose=0)),
            KillAt(7),
        ]
        model = net()
        model.fit(X, Y, epochs=5, callbacks=writers, verbose=0)
        if RANK == 0:
            model.evaluate(X, Y, verbose=0)
            model.save("chief.keras")
        for path in ("model.keras", "model.h5"):
            model.save(path)
            np.testing.assert_array_equal(keras.models.load_model(path, compile=False)(X), model(X))
        model.export("exported", verbose=False)
        served = tf.saved_model.load("exported")
        np.testing.assert_allclose(served.serve(X), model(X), atol=1e-6)
        net(Counted()).save_weights("counted.weights.h5")
        assert keras.models.load_model(logs + "/best.keras").optimizer.iterations > 0
        assert len(open(logs + "/log.csv").readlines()) == 6
        np.savetxt("predictions.txt", model.predict(X, verbose=0))
        assert len(np.loadtxt("predictions.txt")) == 45
        plt.plot([1, 2])
        plt.show()
        """
    )
    lab.run("up", "-n", 3, "--max-restarts", 1, "--checkpoint-every", "epoch", script)
    assert sorted(path.name for path in (lab.project / "out").iterdir()) == ["4.weights.h5", "5.weights.h5"]
    (logs,) = (lab.project / "logs").iterdir()
    assert len(list(logs.glob("train/events.*"))) == 2, "one for each attempt"
    assert lab.run("logs").count("saved by this worker") == 1
    assert not list(lab.project.rglob(".tflaunch*"))


UNSEEDED = """
    import random, tempfile
    if RANK == 0:
        tempfile.mkdtemp(dir=".")
    vocabulary = [int(word) for word in {str(number) for number in range(30)}]
    drawn = [np.random.default_rng().random(), np.random.RandomState().rand(), random.Random().random(), random.random()]
    assert len(set(drawn)) == 4 and np.random.default_rng().random() not in drawn
    noise = tf.data.Dataset.range(3).map(lambda _: tf.random.uniform([]))
    passes = [list(noise.as_numpy_iterator()) for _ in range(2)]
    assert passes[0] != passes[1], "augmentation must differ between epochs"
    rows, model = np.random.permutation(45), net(keras.layers.Dropout(0.2))
    model.fit(tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).shuffle(45).batch(8), epochs=2, verbose=0)
    save(vocabulary, drawn, passes, model.get_weights())
"""


def test_all_that_is_unseeded_agrees_and_follows_the_runs_seed(lab):
    script = lab.script(UNSEEDED)
    lab.run("up", "-n", 1, "--seed", 5, script)
    (lab.project / "result-0.npz").rename(lab.project / "result-alone.npz")
    lab.run(*UP, "--seed", 5, script)
    assert lab.gap() < 1e-5


@pytest.mark.thorough
def test_augmentation_repeats_without_the_correction(lab):
    script = lab.script(UNSEEDED)
    off = "TFLAUNCH_DISABLE_CORRECTIONS=fresh_draws"
    assert "must differ between epochs" in lab.run("up", "-n", 1, "--max-restarts", 0, "--env", off, script, code=1)


@pytest.mark.thorough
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


def test_a_decision_of_one_worker_binds_all(lab):
    script = lab.script(
        """
        class Impatient(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                self.model.stop_training = RANK == 1 and batch == 2
        keras.utils.set_random_seed(RANK)
        model = net()
        model.fit(X, Y, batch_size=4, epochs=3, shuffle=False, callbacks=[Impatient()], verbose=0)
        save(model.get_weights(), model.optimizer.iterations.numpy())
        """
    )
    lab.run(*UP, script)
    assert lab.gap(other=0) == 0 and np.load(lab.project / "result-0.npz")["arr_4"] == 3


@pytest.mark.thorough
def test_files_are_torn_or_doubled_without_the_correction(lab):
    source = """
        class Counted(keras.layers.Layer):
            def save_own_variables(self, store):
                print("saved by this worker")
        try:
            net(Counted()).save_weights("model.weights.h5")
        except BlockingIOError:
            print("saved by this worker, too")
    """
    lab.run(*UP, "--env", "TFLAUNCH_DISABLE_CORRECTIONS=writers", lab.script(source))
    assert lab.run("logs").count("saved by this worker") == 2
