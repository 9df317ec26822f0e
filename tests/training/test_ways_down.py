"""A way of sharing a step out that turns out wrong, or raises an error, gives way to the next."""

import pytest

from lab import against_one_process, largest_gap, warnings_in

HIDDEN_AT_FIRST = """
    class Gated(keras.layers.Layer):
        def build(self, shape):
            self.gate = self.add_weight(shape=(), initializer="zeros", trainable=False)
        def call(self, x):
            self.gate.assign_add(0.01)
            return x + tf.nn.relu(self.gate - 0.1) * tf.reduce_mean(x, 0)

    keras.utils.set_random_seed(0)
    model = net(Gated(name="odd"))
"""


def ways(lab):
    return [(one["what"], one["way"]) for one in lab.status()["sharing"]]


def test_steps_that_a_later_check_finds_wrong_are_taken_again(lab):
    fit = """
    log = keras.callbacks.CSVLogger(f"log-{os.environ.get('TFLAUNCH_WORLD_SIZE', 1)}.csv", append=True)
    history = model.fit(X, Y, batch_size=8, epochs=6, callbacks=[log], verbose=0).history
    save(model.get_weights(), history)
    """
    output = against_one_process(lab, HIDDEN_AT_FIRST + fit, "--max-restarts", 0, "--checkpoint-every", "1steps")
    assert "a check at step 32" in output and output.count("the layer odd (script.py:") == 1
    status = lab.status()
    assert (status["step"], status["restarts"], status["failures"], ways(lab)) == (36, 0, [], [("training", 2)])
    assert len((lab.project / "log-2.csv").read_text().splitlines()) == 7


@pytest.mark.thorough
@pytest.mark.parametrize("epochs", [1, 3])
def test_so_are_those_of_earlier_fits_of_the_model(lab, epochs):
    fits = f"""
    for _ in range({6 // epochs + 1}):
        model.fit(X, Y, batch_size=8, epochs={epochs}, verbose=0)
    save(model.get_weights())
    """
    assert "taken again" in against_one_process(lab, HIDDEN_AT_FIRST + fits, "--max-restarts", 0)


@pytest.mark.thorough
def test_a_fit_that_ends_before_the_second_check_is_checked_at_its_end(lab):
    fit = "    model.fit(X, Y, batch_size=8, epochs=3, verbose=0); save(model.get_weights())"
    assert "a check at step 18" in against_one_process(lab, HIDDEN_AT_FIRST + fit, "--max-restarts", 0)


PAIRS = """
    class Pairs(keras.layers.Layer):
        def call(self, x):
            return tf.reshape(tf.reshape(x, (-1, 2, 6)) * 2, (-1, 6))

    keras.utils.set_random_seed(0)
    model = net(Pairs())
    model.fit(X[:ROWS], Y[:ROWS], batch_size=8, epochs=2, verbose=0)
    save(model.get_weights())
"""


@pytest.mark.thorough
def test_an_error_that_only_a_cut_batch_raises_leads_down(lab):
    """The last batch has six rows, which two workers cannot take in pairs."""
    output = against_one_process(lab, PAIRS.replace("ROWS", "38"), "--max-restarts", 0, "--no-gradient-check")
    assert "Traceback" not in output and "on a part of a batch the step raises" in output
    assert (lab.status()["failures"], ways(lab)) == ([], [("training", 3)])


@pytest.mark.thorough
def test_an_error_that_one_process_raises_too_is_the_scripts(lab):
    output = lab.run("up", "-n", 2, "--max-restarts", 0, lab.script(PAIRS.replace("ROWS", "37")), code=1)
    assert [failure["kind"] for failure in lab.status()["failures"]] == ["exception"]
    assert "Traceback" in output and "script.py" in output


@pytest.mark.thorough
def test_a_new_worker_count_keeps_the_answer_of_a_step_that_mixes_rows(lab):
    source = """
    keras.utils.set_random_seed(0)
    model = net(keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)))
    is_first = os.environ.get("TFLAUNCH_WORLD_SIZE") == "1"
    fail = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (epoch < 2 or not is_first))
    model.fit(X, Y, batch_size=8, epochs=4, callbacks=[fail], verbose=0)
    save(model.get_weights())
    """
    lab.python(lab.script(source))
    lab.run("up", "-n", 1, "--name", "grown", "--max-restarts", 0, "--checkpoint-every", "1steps", "script.py", code=1)
    lab.run("restart", "grown", "-n", 2)
    assert lab.status()["resumed_from"] >= 10
    assert lab.gap() < 1e-5 and ways(lab) == [("training", 2)]


@pytest.mark.thorough
def test_random_layers_that_follow_the_rows_bring_no_warning(lab):
    script = lab.script(
        """
        pictures = np.tile(X[:, None, :, None], (1, 4, 1, 3))
        for policy, random in [("float32", keras.layers.Dropout(0.5)), ("mixed_float16", keras.layers.RandomFlip)]:
            keras.mixed_precision.set_global_policy(policy)
            random = random() if isinstance(random, type) else random
            middle = random, keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.Flatten()
            model = keras.Sequential([keras.Input((4, 4, 3)), *middle, keras.layers.Dense(1)])
            model.compile("adam", "mse")
            model.fit(pictures, Y, batch_size=8, epochs=6, validation_split=0.2, verbose=0)
        """
    )
    assert not warnings_in(lab.run("up", "-n", 2, "--max-restarts", 0, script))
    assert {way for _, way in ways(lab)} == {1}


@pytest.mark.thorough
def test_stateful_draws_follow_a_new_seed_and_a_recovery(lab):
    source = """
    keras.utils.set_random_seed(0)
    model = net(keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))))
    killer = KillAt(*KILLS)
    for seed in (1, 2):
        tf.random.set_seed(seed)
        model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, callbacks=[killer], verbose=0)
    save(model.get_weights())
    """
    against_one_process(lab, source.replace("*KILLS", ""))
    (lab.project / "result-0.npz").rename(lab.project / "undisturbed.npz")
    output = lab.run("up", "-n", 2, "--checkpoint-every", "1steps", lab.script(source.replace("*KILLS", "16")))
    assert lab.status()["restarts"] == 1 and "stateful ops" not in output
    assert largest_gap(lab.project / "result-1.npz", lab.project / "undisturbed.npz") == 0
