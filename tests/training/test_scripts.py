"""Scripts as people write them, unchanged."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.slow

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


def test_all_that_is_unseeded_agrees_and_follows_the_runs_seed(lab):
    script = lab.script(
        """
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
    )
    lab.run("up", "-n", 1, "--seed", 5, script)
    (lab.project / "result-0.npz").rename(lab.project / "result-alone.npz")
    lab.run(*UP, "--seed", 5, script)
    assert lab.gap() < 1e-5
    off = "TFLAUNCH_DISABLE_CORRECTIONS=fresh_draws"
    assert "must differ between epochs" in lab.run("up", "-n", 1, "--max-restarts", 0, "--env", off, script, code=1)


SEEN = """
    class Seen(keras.layers.Layer):
        # The gradient of each entry is the weight that the row of that number had in the loss.
        def build(self, shape):
            self.table = self.add_weight(shape=(45,), initializer="zeros")
        def call(self, x):
            return tf.gather(self.table * 1, tf.cast(tf.round(x[:, :1]), tf.int32))

    def count(data, *rest, **options):
        model = keras.Sequential([keras.Input((2,)), Seen()])
        model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
        model.fit(data, *rest, epochs=2, verbose=0, **options)
        np.testing.assert_allclose(-model.get_weights()[0], 2, atol=1e-5)
        print("each row was used once an epoch")

    class Total(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return y_pred[:, 0]

    IDS = np.stack([np.arange(45), np.zeros(45)], 1).astype("float32")
    ROWS = tf.data.Dataset.from_tensor_slices((IDS, Y))
"""

UNORDERED = """
    def jitter(x, y):
        for _ in tf.range(tf.where(x[0] % 5 == RANK, 2000, 0)):  # each worker is slow on other rows
            x += 0.0 * tf.sin(x)
        return x + tf.random.uniform([2], -0.2, 0.2), y
    count(ROWS.shuffle(45).map(jitter, num_parallel_calls=4, deterministic=False).batch(8))
"""


def test_rows_are_neither_dropped_nor_doubled(lab):
    own = """
    def part(context):
        return ROWS.filter(lambda x, y: (x[0] < 10) == (context.input_pipeline_id == 0)).batch(4)
    count(tf.distribute.get_strategy().distribute_datasets_from_function(part))
    """
    output = lab.run(*UP, lab.script(SEEN + UNORDERED + own))
    assert output.count("each row was used once") == 2 and "statistically equal" in output


@pytest.mark.parametrize(("disabled", "first"), [("", 0), ("element_order", 1)])
def test_a_slow_element_keeps_its_place(lab, disabled, first):
    script = lab.script(
        """
        import threading
        overtaken = threading.Event()
        def rows(number):
            if number == 0:
                overtaken.wait(3)
            yield number
        def read(number):
            return tf.data.Dataset.from_generator(rows, args=[number], output_signature=tf.TensorSpec([], tf.int64))
        for number in tf.data.Dataset.range(2).interleave(read, 2, num_parallel_calls=2, deterministic=False):
            print("read", int(number))
            overtaken.set()
        """
    )
    lab.env["TFLAUNCH_DISABLE_CORRECTIONS"] = disabled
    assert f"read {first}\nread {1 - first}" in lab.run("up", "-n", 1, script)


def test_a_script_that_shares_out_its_own_data(lab):
    script = lab.script(
        SEEN
        + """
    mine = np.array_split(np.arange(45), [30, 44])[RANK]
    count(IDS[mine], Y[mine], batch_size=4)
    model = net()
    model.fit(X[mine], Y[mine], verbose=0)
    np.testing.assert_allclose(model.evaluate(X[mine], Y[mine], verbose=0), np.mean((model(X) - Y) ** 2), rtol=1e-5)
    """
    )
    assert "each row was used once" in lab.run("up", "-n", 3, "--input", "own", script)


def test_shards_are_read_apart_and_may_be_unequal(lab):
    script = lab.script(
        SEEN
        + """
    import json
    for name, numbers in zip("abc", np.array_split(np.arange(45), [30, 44])):
        np.savetxt(f"{name}.txt", numbers)
    read = []
    def parse(line):
        number = tf.strings.to_number(line)
        tf.py_function(lambda number: read.append(int(number)), [number], [])
        return tf.stack([number, 0.0]), [0.0]
    count(tf.data.TextLineDataset(["a.txt", "b.txt", "c.txt"]).map(parse).shuffle(9).batch(7).prefetch(1))
    json.dump(sorted(set(read)), open(f"read-{RANK}.json", "w"))
    count(tf.data.Dataset.list_files("?.txt").interleave(tf.data.TextLineDataset).map(parse).batch(7))
    count(ROWS.shuffle(45).batch(8))
    """
    )
    assert lab.run(*UP, "--input", "shard", script).count("each row was used once") == 3
    read = [json.loads((lab.project / f"read-{rank}.json").read_text()) for rank in (0, 1)]
    assert read == [[*range(30), 44], list(range(30, 44))]


def test_mixed_precision_passes_the_gradient_check(lab):
    script = lab.script(
        """
        for policy in ("mixed_float16", "mixed_bfloat16"):
            keras.mixed_precision.set_global_policy(policy)
            model = net(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(9, "relu"))
            losses = model.fit(X, Y, batch_size=8, epochs=8, verbose=0).history["loss"]
            assert losses[-1] < losses[0]
        """
    )
    assert "warning" not in lab.run(*UP, "--seed", 0, script)


def test_slow_input_is_pointed_out(lab):
    script = lab.script(
        """
        def slowly(x, y):
            tf.py_function(lambda: time.sleep(0.2), [], [])
            return x, y
        net().fit(tf.data.Dataset.from_tensor_slices((X, Y)).map(slowly).batch(5), verbose=0)
        """
    )
    assert "input is the bottleneck" in lab.run(*UP, script)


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
    [("", "import tf_keras as k"), ("import os; os.environ['TF_USE_LEGACY_KERAS'] = '1'", "k = tf.keras")],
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
