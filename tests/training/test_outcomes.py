"""What a step leaves: its update, its logs and its validation, in each input mode and across a recovery."""

import textwrap

import pytest

from lab import against_one_process, largest_gap, warnings_in

PLACES = """
    class Places(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(8, 3)
        def call(self, ids):
            return tf.reduce_mean(tf.tanh(self.table(ids) + self.table(tf.range(tf.shape(ids)[1]))), 1)

    def embedder(cls=keras.Sequential):
        keras.utils.set_random_seed(0)
        model = cls([keras.Input((4,), dtype="int32"), Places(), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return model

    IDS = (np.abs(X) * 3).astype("int32") % 8
"""

OWN = """
    class Sums(keras.Sequential):
        def test_step(self, batch):
            return {"sse": tf.reduce_sum((self(batch[0]) - batch[1]) ** 2)}

    class LogsTheWorst(Sums):
        def train_step(self, batch):
            return {**super().train_step(batch), "worst": tf.reduce_max(self(batch[0]))}

    def rows(count):
        # Rank 1 has nothing of the last batch.
        parts = [np.arange(start, min(start + 8, count)) for start in range(0, count, 8)]
        parts = [np.split(part, [5])[RANK] if "TF_CONFIG" in os.environ else part for part in parts]
        specs = tf.TensorSpec([None, 4], tf.int32), tf.TensorSpec([None, 1])
        return tf.data.Dataset.from_generator(lambda: ((IDS[p], Y[p]) for p in parts if len(p)), output_signature=specs)

    models = [embedder(Sums), embedder(LogsTheWorst)]
    histories = [model.fit(rows(45), validation_data=rows(16), epochs=2, verbose=0).history for model in models]
    save([model.get_weights() for model in models], histories)
"""


def test_workers_with_their_own_data_get_the_lookups_and_logs_of_one_process(lab):
    output = against_one_process(lab, PLACES + OWN, "--input", "own")
    assert "the metric sse depends" in output and "every worker runs the whole batch in training" in output
    assert {(one["what"], one["way"]) for one in lab.status()["sharing"]} == {("training", 3), ("validation", 2)}


@pytest.mark.thorough
def test_sound_updates_pass_the_check_and_it_leaves_no_trace(lab):
    """The first model also shows that a shared lookup is corrected without the check."""
    script = lab.script(
        textwrap.indent(PLACES, "    ")
        + """
        from keras import layers, optimizers
        warm_up = optimizers.schedules.CosineDecay(0.0, 20, warmup_target=0.01, warmup_steps=5)
        model = embedder()
        model.fit(IDS, Y, batch_size=8, verbose=0)
        results = model.get_weights()
        for policy, make in [
            ("float32", lambda: optimizers.Adam(0.01, use_ema=True)),
            ("float32", lambda: optimizers.Lion(warm_up, gradient_accumulation_steps=2)),
            ("mixed_float16", lambda: optimizers.AdamW(0.01)),
        ]:
            keras.mixed_precision.set_global_policy(policy)
            # The gradient of a bias before BatchNormalization is all rounding.
            model = net(layers.Dense(1), layers.BatchNormalization(), layers.Dropout(0.1))
            model.compile(make(), "mse", metrics=["mae"])
            history = model.fit(X, Y, batch_size=8, epochs=6, validation_split=0.1, verbose=0).history
            state = [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
            results += [state, history, np.random.rand(), tf.random.uniform([]), keras.random.normal([])]
        save(results)
        """
    )
    assert not warnings_in(lab.run("up", "-n", 2, "--seed", 0, script))
    (lab.project / "result-0.npz").rename(lab.project / "result-checked.npz")
    lab.run("up", "-n", 2, "--seed", 0, "--no-gradient-check", script)
    assert lab.gap("checked") == 0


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
    assert not warnings_in(lab.run("up", "-n", 2, "--max-restarts", 0, "--seed", 0, script))


LATE = """
    class Late(keras.Sequential):
        def gate(self, last):
            return tf.cast((self.optimizer.iterations > 20) & (self.optimizer.iterations < last), tf.float32)
        def train_step(self, batch):
            return {**super().train_step(batch), "sum": 1 + self.gate(99) * tf.reduce_sum(batch[1])}
        def test_step(self, batch):
            # The check of a restarted worker would see no fault here, and cut the validation again.
            errors = self(batch[0]) - batch[1]
            return {"error": tf.reduce_mean(errors**2) + self.gate(40) * tf.reduce_sum(errors)}

    model = embedder(Late)
    killer = KillAt(*map(int, os.environ.get("KILL_AT", "").split()))
    history = model.fit(IDS, Y, batch_size=4, epochs=5, validation_data=(IDS[:9], Y[:9]), validation_batch_size=9,
                        callbacks=[killer], verbose=0).history
    save(model.get_weights(), history["sum"], history["val_error"])
"""


@pytest.mark.thorough
def test_a_recovery_takes_the_way_that_a_later_check_chose(lab):
    output = against_one_process(lab, PLACES + LATE)
    notices = "every worker runs the whole batch in training", "the calls of models and layers are cut in validation"
    assert list(map(output.count, notices)) == [1, 1]
    (lab.project / "result-0.npz").rename(lab.project / "undisturbed.npz")
    # Each of the two late checks ends an attempt.
    output = lab.run("up", "-n", 2, "--checkpoint-every", "1steps", "--env", "KILL_AT=0 0 43", "script.py")
    assert lab.status()["restarts"] == 1 and list(map(output.count, notices)) == [1, 1]
    assert largest_gap(lab.project / "result-1.npz", lab.project / "undisturbed.npz") == 0
