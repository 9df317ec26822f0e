"""`tflaunch export`, judged by the files that Keras itself writes and by loading the result in plain Python."""

import io
import json
import subprocess
import sys
import tarfile

import h5py
import numpy as np
import pytest

from command_line import call
from lab import ROOT, largest_gap, thorough, until, weights
from tflaunch.store import checkpoints

RELEASE = "7c74ebc"
# It saves its own model after each step, and fails or waits after the seventh.
STEPS = """
    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.save(f"own-{int(self.model.optimizer.iterations)}.keras")

        def on_train_batch_begin(self, batch, logs=None):
            while int(self.model.optimizer.iterations) == 7 and not os.path.exists("go"):
                open("waiting", "w").close()
                time.sleep(0.02)
            assert int(self.model.optimizer.iterations) < int(os.environ.get("LAST", 7))

    open("started", "a").write("once\\n")
    net(keras.layers.BatchNormalization()).fit(X, Y, batch_size=9, epochs=99, verbose=0, callbacks=[Note()])
"""


def tree(path):
    found = {}

    def note(name, item):
        value = (item.dtype, item.shape, np.asarray(item[()]).tobytes()) if isinstance(item, h5py.Dataset) else None
        found[name] = value, dict(item.attrs)

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def exported_step(lab, *args):
    """It must hold the very weights that the script saved at the step that the command names."""
    output = call(lab, "export", *args, "-o", "out.keras")
    step = int(output.partition("exported step ")[2].split()[0])
    assert largest_gap(weights(lab.project / "out.keras"), weights(lab.project / f"own-{step}.keras")) == 0
    return step, output


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts}


@pytest.mark.parametrize(
    "cases",
    [("plain", "subclassed", "text", "opaque"), thorough(("lora", "bfloat", "changed", "recurrent", "wired"))],
    ids=["usual", "rare"],
)
def test_the_model_of_each_fit_loads_and_predicts_as_it_did(lab, cases):
    lab.run("up", "-n", 2, "--checkpoint-every", "1steps", lab.copy("exported.py"), "train", *cases)
    (lab.project / "exported.py").unlink()
    before, said = snapshot(lab.home), {}
    for number, case in enumerate(cases, 1):
        output = call(lab, "export", "--fit", number, "-o", f"{case}.weights.h5")
        assert f"exported step {4 * number} of" in output and f"training call {number} of {len(cases)}" in output
        assert tree(lab.project / f"{case}.weights.h5") == tree(lab.project / f"{case}-own.weights.h5")
        said[case] = call(lab, "export", "--fit", number, "-o", f"{case}.keras", code=2 * (case == "opaque"))
    assert f"exported step {4 * len(cases)} of" in call(lab, "export", "-o", "last.weights.h5")
    assert f"only {len(cases)} training calls" in call(lab, "export", "--fit", 9, "-o", "none.keras", code=2)
    assert snapshot(lab.home) == before
    loaded = lab.python(lab.copy("exported.py"), "load", *cases)
    assert all((f"loaded {case}" in loaded) == (case != "opaque") for case in cases)
    if "opaque" in cases:
        assert "get_config" in said["opaque"] and "Export it as .weights.h5" in said["opaque"]
        assert "custom_objects for Net" in said["subclassed"] and "safe_mode=False" in said["plain"]
        assert "Load it with" not in said["text"]


@pytest.mark.thorough
def test_a_live_run_and_then_a_failed_one_with_a_damaged_checkpoint(lab):
    options = "--checkpoint-every", "1steps", "--max-restarts", 0, "--env", "LAST=60"
    lab.write("cluster.yaml", json.dumps({"checkpoint": {"dir": "saved", "keep": 2}}))
    watcher = lab.start("up", "--name", "job", *options, lab.script(STEPS))
    lab.wait_for("checkpoint", lambda event: event["step"] == 7)
    assert exported_step(lab)[0] == 7
    (lab.project / "go").touch()
    while watcher.poll() is None:  # each step prunes a checkpoint
        exported_step(lab)
    lab.finish(watcher, 1)
    folder = lab.project / "saved/job"
    older, newest = checkpoints.scan(folder)
    assert exported_step(lab, "job")[0] == newest.step
    for position, code in ((newest, 0), (older, 2)):
        blob = folder / position.name / checkpoints.read_manifest(folder / position.name)["arrays"]
        blob.write_bytes(blob.read_bytes()[::-1])
        assert f"damaged checkpoint of step {newest.step}" in call(lab, "export", "-o", "out.keras", code=code)
        assert largest_gap(weights(lab.project / "out.keras"), weights(lab.project / f"own-{older.step}.keras")) == 0
    assert not list(lab.project.glob(".tflaunch*"))


def as_released(lab, *args, code=0):
    """Run the code of the last release, whose checkpoints hold no blueprints."""
    done = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "launcher"], capture_output=True)
    if done.returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(old := lab.home.parent / "old", filter="data")
    lab.run("-m", "tflaunch", *args, program=sys.executable, env={"PYTHONPATH": str(old / "launcher")}, code=code)
    assert not any("models" in json.loads(path.read_text())["content"] for path in lab.home.rglob("manifest.json"))


@pytest.mark.thorough
def test_a_checkpoint_of_the_last_release_needs_the_script_as_it_was_and_changes_no_file(lab):
    (lab.project / "go").touch()
    script = lab.script(STEPS)
    as_released(lab, "up", "-n", 2, "--checkpoint-every", "1steps", "--max-restarts", 0, script, code=1)
    lab.write(script, (lab.project / script).read_text().replace("net(", "net(keras.layers.ReLU(), "))
    before = snapshot(lab.project) | snapshot(lab.home)
    assert exported_step(lab)[0] in (6, 7)
    (lab.project / "out.keras").unlink()
    assert snapshot(lab.project) | snapshot(lab.home) == before
    for pinned in lab.folder().glob(".tflaunch/sources-*/*"):
        pinned.unlink()
    assert "it has changed since" in call(lab, "export", "-o", "out.keras", code=2)
    assert not (lab.project / "out.keras").exists()
    lab.assert_no_processes()


@pytest.mark.thorough
def test_several_fits_of_the_last_release_whose_rounds_only_their_order_tells_apart(lab):
    as_released(lab, "up", lab.copy("exported.py"), "train", "plain", "text", "subclassed")
    call(lab, "export", "-o", "subclassed.weights.h5")
    assert tree(lab.project / "subclassed.weights.h5") == tree(lab.project / "subclassed-own.weights.h5")
    assert "which round" in call(lab, "export", "-o", "subclassed.keras", code=2)


@pytest.mark.thorough
def test_two_fits_of_the_last_release_with_a_vocabulary(lab):
    lab.copy("exported.py")
    script = lab.write("two.py", "from exported import train\ntrain('plain')\ntrain('text')")
    as_released(lab, "up", "-n", 2, script)
    for number, case in ((1, "plain"), (2, "text")):
        for suffix in (".keras", ".weights.h5"):
            call(lab, "export", "--fit", number, "-o", case + suffix)
    assert lab.python("exported.py", "load", "plain", "text").count("loaded ") == 2


TRACKED = """
    import tflaunch
    first, second = net(), net(keras.layers.BatchNormalization())
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(second.trainable_variables)
    for step in range(tflaunch.track(first=first, second=second, optimizer=optimizer), 3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((second(X, training=True) - Y) ** 2)
        optimizer.apply(tape.gradient(loss, second.trainable_variables), second.trainable_variables)
        tflaunch.progress(loss=loss)
    second.save("own-3.keras")
"""


@pytest.mark.thorough
def test_a_tracked_loop_with_two_models(lab):
    lab.run("up", "-n", 2, "--checkpoint-every", "1steps", lab.script(TRACKED))
    assert "Choose with --model: first, second" in call(lab, "export", "-o", "out.keras", code=2)
    assert exported_step(lab, "--model", "second")[0] == 3


LEGACY = """
    import sys, numpy as np, tf_keras as keras
    x = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    if sys.argv[1:]:
        model.load_weights("out.weights.h5")
        for one in (model, loaded := keras.saving.load_model("out.keras")):
            np.testing.assert_allclose(one.get_weights()[0], np.load("kernel.npy"))
            np.testing.assert_allclose(one.predict(x), np.load("wanted.npy"), atol=float(sys.argv[1]))
        assert int(loaded.optimizer.iterations) == 4
    else:
        model.fit(x, x[:, :1], batch_size=8, epochs=2)
        np.save("kernel.npy", model.get_weights()[0])
        np.save("wanted.npy", model(x))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("is_old", [False, True])
def test_tf_keras(lab, is_old):
    script = lab.write("legacy.py", LEGACY)
    as_released(lab, "up", script) if is_old else lab.run("up", script)
    assert "tf_keras.saving.load_model" in call(lab, "export", "-o", "out.keras")
    call(lab, "export", "-o", "out.weights.h5")
    lab.python(script, 1e-6)


@pytest.mark.thorough
def test_the_chief_of_tf_keras_describes_its_model_without_the_others(lab):
    lab.run("up", "-n", 2, "--max-restarts", 0, lab.write("legacy.py", LEGACY))
    call(lab, "export", "-o", "out.weights.h5")
    with h5py.File(lab.project / "out.weights.h5") as file:
        assert np.array_equal(file["layers/dense/vars/0"], np.load(lab.project / "kernel.npy"))


@pytest.mark.thorough
def test_a_remote_chief_in_mid_run(lab, hosts):
    lab.write("cluster.yaml", json.dumps(hosts.spec("h1")))
    lab.run("up", "--detach", "--checkpoint-every", "1steps", lab.script(STEPS))
    lab.wait_for("checkpoint", lambda event: event["step"] == 7)
    assert "exported step 7 of" in call(lab, "export", "-o", "out.keras")
    until(lambda: "own-7.keras" in lab.run("fetch") or (lab.folder() / "outputs/own-7.keras").exists())
    assert largest_gap(weights(lab.project / "out.keras"), weights(lab.folder() / "outputs/own-7.keras")) == 0
