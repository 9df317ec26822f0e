"""`tflaunch verify`, on scripts that agree with one process and on scripts that do not."""

import pytest

from lab import EQUAL_SHARES

CNN = """
    import shutil
    shutil.rmtree("out")
    os.makedirs("out")
    os.rename("out", "old")
    for name in ("download", "out/log.csv"):
        if name != "download" or not os.path.exists(name):
            open("part", "w").close()
            os.replace("part", name)
    open("download").close()
    images = np.random.default_rng(0).random((150, 16, 16, 3), "float32")
    model = keras.Sequential([
        keras.Input((16, 16, 3)), keras.layers.Conv2D(16, 3), keras.layers.BatchNormalization(), keras.layers.ReLU(),
        keras.layers.MaxPooling2D(), keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(3),
    ])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    writers = [keras.callbacks.ModelCheckpoint("out/model.keras"), keras.callbacks.CSVLogger("out/log.csv")]
    model.fit(images, np.arange(150) % 3, epochs=1000, callbacks=[*writers, keras.callbacks.TensorBoard("out")])
"""


@pytest.mark.thorough
def test_a_sound_cnn_passes_at_its_own_floor_and_no_file_is_touched(lab):
    for name in ("out/model.keras", "out/log.csv"):
        lab.write(name, "precious")
    output = lab.run("verify", "--seed", 0, lab.script(CNN))
    assert "within the model's own rounding floor" in output and "conv2d/kernel" in output
    assert [path.read_text() for path in (lab.project / "out").iterdir()] == ["precious"] * 2
    assert not lab.home.exists()
    lab.assert_no_processes()


FIT = "net().fit(X, Y, batch_size=8, epochs=9)"


def test_a_wrong_weight_of_a_worker_is_found_with_its_step(lab):
    script = lab.script(f"{EQUAL_SHARES}\n{FIT}")
    assert "first part at step 6" in lab.run("verify", "--steps", 8, "--no-gradient-check", script, code=1)


@pytest.mark.thorough
def test_three_workers_pass_within_the_bound(lab):
    output = lab.run("verify", "--workers", 3, lab.script(FIT))
    assert "within 1e-05" in output and "scope" not in output


@pytest.mark.thorough
@pytest.mark.parametrize("wrap", ["", "tf.function"])
def test_a_plain_loop_is_compared_and_its_way_shown(lab, wrap):
    source = f"""
    model, optimizer = net(), keras.optimizers.Adam(0.01)
    size = int(os.environ["TFLAUNCH_WORLD_SIZE"])
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    step = {wrap}(step)
    while True:
        step()
    """
    output = lab.run("verify", "--steps", 6, lab.script(source))
    assert "over 6 steps, within 1e-05" in output and "dense_1/kernel" in output and "calls" in output
    output = lab.run("verify", "--steps", 6, lab.script(source.replace("- Y)", "- Y * size)")), code=1)
    assert "first part at step 1" in output


@pytest.mark.thorough
def test_a_script_with_a_scope_is_told_what_it_is_compared_with(lab):
    script = lab.script(
        """
        with tf.distribute.MirroredStrategy().scope():
            model = net()
        model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(45).batch(8))
        """
    )
    output = lab.run("verify", "--steps", 3, script)
    assert "within 1e-05" in output and "the reference is the same script without the scope" in output


@pytest.mark.parametrize(
    ("source", "explanation"),
    [
        ("net().fit(X, Y, batch_size=4 * tf.distribute.get_strategy().num_replicas_in_sync)", "replica count"),
        ("keras.utils.set_random_seed(os.getpid()); net().fit(X, Y)", "does not repeat"),
    ],
)
@pytest.mark.thorough
def test_other_causes_are_explained(lab, source, explanation):
    assert explanation in lab.run("verify", lab.script(source), code=1)
