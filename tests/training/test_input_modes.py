"""Which rows each worker gets, and in what order, under each `--input`."""

import json

import pytest

UP = ("up", "-n", 2, "--max-restarts", 0)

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


FROM_A_FUNCTION = """
    def part(context):
        return ROWS.filter(lambda x, y: (x[0] < 10) == (context.input_pipeline_id == 0)).batch(4)
    count(tf.distribute.get_strategy().distribute_datasets_from_function(part))
"""

# The first element waits until the second has been read, or for so many seconds.
SLOW_ELEMENT = """
    import threading
    overtaken = threading.Event()
    def rows(number):
        if number == 0:
            overtaken.wait({seconds})
        yield number
    def read(number):
        return tf.data.Dataset.from_generator(rows, args=[number], output_signature=tf.TensorSpec([], tf.int64))
    order = []
    for number in tf.data.Dataset.range(2).interleave(read, 2, num_parallel_calls=2, deterministic=False):
        order.append(int(number))
        overtaken.set()
    print("read", order)
"""

SLOW_INPUT = """
    def slowly(x, y):
        tf.py_function(lambda: time.sleep(0.2), [], [])
        return x, y
    model = net()
    until_told = lambda *_: setattr(model, "stop_training", os.path.exists("go"))
    model.fit(tf.data.Dataset.from_tensor_slices((X[:10], Y[:10])).map(slowly).batch(5), epochs=999, verbose=0,
              callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=until_told)])
"""


def test_rows_are_neither_dropped_nor_doubled_nor_overtaken_and_slow_input_is_pointed_out(lab):
    script = lab.script(SEEN + UNORDERED + FROM_A_FUNCTION + SLOW_ELEMENT.format(seconds=3) + SLOW_INPUT)
    watcher = lab.start(*UP, script)
    lab.wait_for("notice", lambda event: "input is the bottleneck" in event["message"])
    lab.write("go", "")
    output = lab.finish(watcher)
    assert output.count("each row was used once") == 2 and "statistically equal" in output
    assert "read [0, 1]" in output and "input is the bottleneck" in output


@pytest.mark.thorough
def test_a_slow_element_is_overtaken_without_the_correction(lab):
    lab.env["TFLAUNCH_DISABLE_CORRECTIONS"] = "element_order"
    assert "read [1, 0]" in lab.run("up", "-n", 1, lab.script(SLOW_ELEMENT.format(seconds=200)))


@pytest.mark.thorough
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
