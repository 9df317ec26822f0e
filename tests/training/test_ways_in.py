"""A module, a notebook and a function each train as a script does: here, on SSH hosts, and through a kill."""

import json
import sys

import pytest

from lab import largest_gap, made_once, thorough, warnings_in
from ways_in import notebook, trainer_as


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return made_once(tmp_path_factory, "plain", lambda lab: lab.python(lab.copy("trainer.py"))) / "result-0.npz"


@pytest.mark.parametrize(
    ("way", "place"),
    [
        *[("module", "here"), thorough("notebook", "here"), thorough("function", "here")],
        *[thorough("module", "ssh"), ("notebook", "ssh"), ("function", "ssh")],
    ],
)
def test_each_way_in_matches_plain_python_through_a_kill(lab, plain, request, way, place):
    if place == "ssh":
        hosts = request.getfixturevalue("hosts")
        lab.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2")))
    output = lab.python(*trainer_as(way, lab, "0:1:35:kill"))
    status, written = lab.status(), lab.folder() / "outputs" if place == "ssh" else lab.project
    assert (status["restarts"], len(status["workers"])) == (1, 2) and status["resumed_from"]
    assert largest_gap(written / "result-0.npz", plain) < 1e-5
    assert warnings_in(output) == []
    if way == "function":
        assert "returned after 80 steps" in output
    if way == "notebook":
        assert [path.read_bytes()[1:4] for path in lab.folder().glob("figures/*")] == [b"PNG"]
        marks = [written / "marks.txt", *(hosts.disk("h2").rglob("marks.txt") if place == "ssh" else ())]
        assert [path.read_text() for path in marks] == ["once\n"] * (1 + (place == "ssh"))


KERNEL_CELLS = [
    """
    import os, signal
    import keras, numpy as np, tensorflow as tf
    import tflaunch

    x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
    y = x.sum(1, keepdims=True)
    SCALE = 2.0

    @tf.function
    def positive(value):
        if value < 0:  # AutoGraph needs the cell's source for this
            value = -value
        return value

    class Scaled(keras.layers.Dense):
        def call(self, inputs):
            return SCALE * super().call(inputs)

    def squashed(value):
        return keras.ops.tanh(value)

    def kill(batch, logs):
        if (os.environ.get("TFLAUNCH_ATTEMPT"), os.environ.get("TFLAUNCH_RANK"), batch) == ("0", "1", 4):
            os.kill(os.getpid(), signal.SIGKILL)

    def train(epochs):
        model = keras.Sequential([keras.Input((4,)), Scaled(8, activation=squashed), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(x, y, batch_size=16, epochs=epochs, verbose=2, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=kill)])
        assert positive(tf.constant(-2.0)) == 2
        return model
    """,
    """
    keras.config.set_epsilon(1e-3)
    keras.utils.set_random_seed(3)
    alone = train(3)
    """,
    """
    keras.utils.set_random_seed(3)
    call = Scaled.call
    run = tflaunch.launch(train, args=[3], workers=2)
    """,
    """
    model = run.result()
    assert type(model.layers[0]) is Scaled and Scaled.call is call and model.layers[0].activation is squashed
    for ours, theirs in zip(model.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert (run.status().restarts, run.status()["step"]) == (1, 18)
    import threading
    [thread.join() for thread in threading.enumerate() if thread.name == "tflaunch-display"]
    """,
]


def test_a_real_kernel_that_has_used_tensorflow_launches_its_function(lab):
    lab.env |= {"IPYTHONDIR": str(lab.project / "ipython"), "JUPYTER_RUNTIME_DIR": str(lab.project / "jupyter")}
    execute = "import nbclient, nbformat; b = nbformat.read('book.ipynb', 4); nbclient.execute(b); nbformat.write(b, 'done.json')"
    notebook(lab, *KERNEL_CELLS)
    lab.python("-c", execute)
    *_, launched, waited = json.loads((lab.project / "done.json").read_text())["cells"]
    (display,) = launched["outputs"]
    assert "succeeded" in "".join(display["data"]["text/html"])
    printed = "".join(line for output in waited["outputs"] for line in output.get("text", ""))
    assert "Epoch 3/3" in printed and "resumed from step" in printed


def test_restart_with_other_arguments_trains_on_from_a_finished_run(lab):
    script = lab.write(
        "train.py",
        """
        import sys, keras, numpy as np
        keras.utils.set_random_seed(1)
        x = np.random.normal(size=(64, 4)).astype("float32")
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(x, x.sum(1), epochs=int(sys.argv[2]), batch_size=16, verbose=2)
        np.savez(sys.argv[3], *model.get_weights())
        """,
    )
    alone = lab.start(script, "--epochs", 4, "alone", program=sys.executable)
    lab.run("up", "-n", 2, script, "--epochs", 2, "short")
    output = lab.run("restart", "train-1", "--", "--epochs", 4, "long")
    lab.finish(alone)
    assert "Epoch 3/4" in output and "Epoch 1/4" not in output and warnings_in(output) == []
    assert largest_gap(lab.project / "long.npz", lab.project / "alone.npz") < 1e-5


@pytest.mark.thorough
def test_each_fold_of_a_timed_cell_keeps_its_own_checkpoint(lab):
    head = """
    import os, keras, numpy as np
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    def kill(batch, logs):
        if os.environ.get("TFLAUNCH_ATTEMPT") == "0" and (fold, batch) == (1, 2):
            os.kill(os.getpid(), 9)
    found = []
    """
    loop = """
    for fold in range(3):
        keras.utils.set_random_seed(fold)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(x, x[:, fold], epochs=2, batch_size=16, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=kill)])
        found += model.get_weights()
    np.savez(os.environ.get("TFLAUNCH_RANK", "alone"), *found)
    """
    lab.python(lab.write("plain.py", head + loop))
    book = notebook(lab, head, "    %%time" + loop)
    output = lab.run("up", "-n", 2, book)
    assert lab.status()["restarts"] == 1 and warnings_in(output) == []
    assert largest_gap(lab.project / "0.npz", lab.project / "alone.npz") < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["module", "notebook"])
def test_verify_takes_it(lab, way):
    assert "agree" in lab.run("verify", "--steps", 3, *trainer_as(way, lab)[5:])


OUTSIDE = """
import keras, numpy as np, pytest, tensorflow as tf, tflaunch

keras.config.set_floatx("float64")
x = np.random.default_rng(0).normal(size=(64, 4))

@keras.saving.register_keras_serializable("mine")
class Head(keras.Model):
    def __init__(self, units, **options):
        super().__init__(**options)
        self.units, self.dense = units, keras.layers.Dense(units)
    def call(self, inputs):
        return self.dense(inputs)
    def get_config(self):
        return {**super().get_config(), 'units': self.units}

base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)], trainable=False)
model = keras.Sequential([keras.Input((4,)), base, Head(1)])
optimizer, kernel = keras.optimizers.Adam(), base.weights[0]
model.compile(optimizer, "mse")
model.fit(x, x.sum(1), epochs=1, verbose=0, shuffle=False)

def tune():
    assert base is model.layers[0] and kernel is base.weights[0] and optimizer is model.optimizer
    assert keras.layers.Dense(1).dtype == "float64" and keras.saving.get_registered_object("mine>Head") is type(model.layers[1])
    optimizer.learning_rate = 0.1
    history = model.fit(x, x.sum(1), epochs=2, batch_size=16, verbose=0, shuffle=False)
    return {"history": history, "base": base, "model": model}

theirs, ours = tflaunch.launch(tune, workers=2).result(), tune()
assert theirs["base"] is theirs["model"].layers[0] and theirs["history"].model is theirs["model"]
np.testing.assert_allclose(theirs["history"].history["loss"], ours["history"].history["loss"], rtol=1e-5)
np.testing.assert_allclose(theirs["model"](x), model(x), atol=1e-5)

other = keras.Sequential([keras.Input((4,)), base])
with pytest.raises(tflaunch.UsageError, match="share layers"):
    tflaunch.launch(lambda: (model, other))
data = tf.data.Dataset.range(3)
with pytest.raises(tflaunch.UsageError, match="the variable `data` cannot be pickled"):
    tflaunch.launch(lambda: data)

class Scaled(keras.Model):
    def __init__(self, inner=None, scale=1.0):
        super().__init__()
        self.inner, self.scale, self.last = inner, scale, keras.layers.Dense(1)
    def call(self, inputs):
        return self.scale * self.last(self.inner(inputs))

class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.constant(0.01, "float64")

class Loss(keras.losses.Loss):
    def __init__(self, power):
        super().__init__()
        self.power = power
    def call(self, wanted, got):
        return (wanted - got) ** self.power

def without_configs():
    scaled = Scaled(keras.Sequential([keras.layers.Dense(3)]), scale=3.0)
    scaled.compile(keras.optimizers.SGD(Schedule()), "mse")
    scaled.fit(x, x.sum(1), verbose=0)
    around = keras.Model(inputs := keras.Input((4,)), Scaled(keras.layers.Dense(2), 2.0)(inputs))
    around.compile("sgd", Loss(2))
    return scaled, scaled.inner, around, scaled.predict(x), around.predict(x)

scaled, inner, around, *predicted = tflaunch.launch(without_configs, workers=2).result()
assert type(scaled) is Scaled and inner is scaled.inner
np.testing.assert_allclose([scaled(x), around(x)], predicted, atol=1e-6)
with pytest.raises(tflaunch.UsageError, match="Scaled has no get_config"):
    tflaunch.launch(lambda: scaled)
"""


def test_models_from_outside_the_function_keep_their_ties_and_state(lab):
    lab.python(lab.write("driver.py", OUTSIDE))
