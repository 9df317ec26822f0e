"""A call whose steps may be wrong trains from its start, and nothing that it wrote comes back."""

from contextlib import suppress

import keras
import numpy as np

from tflaunch.store import checkpoints
from tflaunch.worker.checkpoint import void_files
from tflaunch.worker.core.runtime import run

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


class Interrupted(Exception):
    pass


def fit(folder, rate):
    def interrupt(batch, logs):
        if (run.attempt, run.progress.step) in ((0, 3), (1, 7), (2, 4)):
            raise Interrupted

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse", run_eagerly=True)
    folder.mkdir(exist_ok=True)
    callbacks = [
        keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        keras.callbacks.ModelCheckpoint(folder / "{loss:.4f}.weights.h5", save_weights_only=True),
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
        keras.callbacks.LambdaCallback(on_train_batch_end=interrupt),
    ]
    model.fit(X, X[:, :1], batch_size=4, epochs=4, verbose=0, callbacks=callbacks)
    names = sorted(path.name for path in folder.iterdir())
    return [weight.tolist() for weight in model.get_weights()], (folder / "log.csv").read_text(), names


def test_the_new_training_equals_one_that_had_no_void_call(tmp_path, worker, patched):
    def attempt(rate, *void_fits):
        runs.append(worker(attempt=len(runs), checkpoint_every=("steps", 1)))
        run.settings.void_fits, run.settings.expected_step = list(void_fits), 2 if run.attempt else None
        void_files.take_back()
        with suppress(Interrupted):
            return fit(tmp_path / "out", rate)

    expected, runs = fit(tmp_path / "alone", 0.1), []
    with patched():  # the lower rate stands for steps that are wrong
        assert [attempt(0.01), attempt(0.01), attempt(0.1, 0), attempt(0.1, 0)] == [None, None, None, expected]
    assert [[resumed["step"] for resumed in one.reporter.of_type("resumed")] for one in runs] == [[], [2], [], [3]]
    assert {checkpoints.Position.parse(path.name).fit for path in run.paths.checkpoints.glob("step-*")} == {1}
    assert len(list((run.paths.root / "void/fit-0/out").glob("*.weights.h5"))) == 3


def test_a_model_that_something_else_has_replaced_stays(tmp_path, worker):
    models = [tmp_path / name for name in ("void.keras", "replaced.keras", "earlier.keras")]
    for path, number in zip(models, (1, 1, 0), strict=True):
        path.write_text("weights")
        void_files.note_model(number, str(path))
    models[1].write_text("the user's own")
    worker(attempt=1).settings.void_fits = [1]
    void_files.take_back()
    assert [path.exists() for path in models] == [False, True, True]
    assert (run.paths.root / "void/fit-1/void.keras").read_text() == "weights"
