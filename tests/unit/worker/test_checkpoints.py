"""Packing state, and a fit that is saved and resumed, all in one process."""

import io
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tflaunch
from in_process import Left
from tflaunch.worker.checkpoint.callback_state import CallbackState
from tflaunch.worker.checkpoint.content import FitContent, LoopContent, from_manifest
from tflaunch.worker.checkpoint.restoring import assign
from tflaunch.worker.checkpoint.saver import saver
from tflaunch.worker.checkpoint.stored_arrays import StoredArrays
from tflaunch.worker.core.packing import NotPlain, Packer, to_bytes, unpack
from tflaunch.worker.core.runtime import run

KEYS = st.none() | st.booleans() | st.integers() | st.text("aé\n") | st.binary(max_size=3)
VALUES = st.recursive(
    KEYS | st.floats(allow_nan=False) | st.frozensets(KEYS, max_size=1),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).flatmap(lambda items: st.sampled_from([items, tuple(items), deque(items, 5)])),
        st.dictionaries(KEYS, inner, max_size=3).flatmap(
            lambda items: st.sampled_from([items, OrderedDict(items), defaultdict(list, items)])
        ),
    ),
    max_leaves=8,
)


def through_disk(packed, packer):
    layout, parts = to_bytes(packer.arrays)
    packed, layout = json.loads(json.dumps([packed, layout]))
    return packed, StoredArrays(layout, io.BytesIO(b"".join(parts)))


def packed_and_back(value):
    packer = Packer()
    return unpack(*through_disk(packer.value(value), packer))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(VALUES)
def test_plain_values_come_back_with_their_types(value):
    assert repr(packed_and_back(value)) == repr(value)


def test_arrays_come_back_with_their_types():
    value = [np.arange(6, dtype="int8").reshape(2, 3).T, np.float16(2), tf.ones(2, tf.bfloat16), Counter("aab")]
    assert repr(packed_and_back(value)) == repr(value)
    for odd in (object(), np.array([None]), {"key": lambda: 0}):
        with pytest.raises(NotPlain):
            Packer().value(odd)


def test_a_callback_gets_back_what_it_has_changed_and_keeps_new_settings(worker):
    def made(patience):
        callback = type("Own", (keras.callbacks.Callback,), {})()
        vars(callback).update(patience=patience, seen=[], draws=random.Random(1), odd=type("Namespace", (), {})())
        return callback, CallbackState([callback])

    (first, saving), (second, restoring), packer, reporter = made(1), made(2), Packer(), worker().reporter
    first.seen.append(first.draws.random())
    held = second.seen
    restoring.restore(*through_disk(saving.pack(packer), packer))
    assert (second.patience, held, second.draws.random()) == (2, first.seen, first.draws.random())
    assert "Own.odd is a Namespace, which a checkpoint cannot hold" in reporter.notices


def test_variables_that_no_longer_fit_stop_the_run_unless_they_are_optional(worker):
    packer, reporter, longer = Packer(), worker().reporter, tf.Variable([0.0, 0.0], name="longer")
    saved, arrays = through_disk(packer.variables({"metrics": [tf.Variable([1.0])]}), packer)
    assign(saved, {"metrics": [longer]}, arrays, optional=("metrics",))
    assert "start anew" in reporter.notices and not longer.numpy().any()
    with pytest.raises(Left, match=r"no longer fits the model: longer:0 is float32 \(2,\)"):
        assign(saved, {"metrics": [longer]}, arrays)


class Interrupted(Exception):
    pass


X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
INPUTS = {
    "arrays": lambda: {"x": X, "y": X[:, :1], "batch_size": 4},
    "dataset": lambda: {
        "x": tf.data.Dataset.from_tensor_slices((X, X[:, :1])).shuffle(12, seed=1).batch(4),
        "shuffle": False,
    },
}
STORED = {"models", "layout", "arrays", "files", "census", "call", "variables", "random"}
OF_A_FIT = {"paths", "rows", "world", "position", "stopped", "last_batch", "length", "step", "rates", "trainable"}
OF_A_FIT |= {"callbacks", "first_random", "marks", "logs", "epoch_logs"}


def newest_manifest(folder):
    return json.loads(max(folder.glob("run/checkpoints/step-*/manifest.json")).read_text())["content"]


@pytest.mark.parametrize("kind", INPUTS)
def test_a_fit_resumes_in_mid_epoch_and_changes_no_bit(tmp_path, worker, patched, kind):
    def interrupt(batch, logs):
        if (run.attempt, run.progress.step) == (0, 5):
            raise Interrupted

    def fit(*callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
        model.compile("adam", "mse", run_eagerly=True)
        log = keras.callbacks.CSVLogger(tmp_path / "log.csv")
        model.fit(**INPUTS[kind](), epochs=3, verbose=0, callbacks=[log, *callbacks])
        return [weight.tolist() for weight in model.get_weights()], (tmp_path / "log.csv").read_text()

    def attempt():
        runs.append(worker(attempt=len(runs), checkpoint_every=("steps", 2)))
        try:
            return fit(keras.callbacks.LambdaCallback(on_train_batch_end=interrupt))
        except Interrupted:
            return None

    expected, runs = fit(), []
    with patched():
        assert [attempt(), attempt()] == [None, expected]
    assert runs[1].reporter.of_type("resumed") == [{"type": "resumed", "step": 4, "finished": False}]
    assert [epoch["step"] for epoch in runs[1].reporter.of_type("epoch")] == [6, 9]
    assert not any(one.progress.has_unsaved_steps for one in runs)

    manifest = newest_manifest(tmp_path)
    assert manifest.keys() == STORED | OF_A_FIT and manifest["position"] == [0, 3, 0, None]
    first_release = {key: value for key, value in manifest.items() if key not in ("rows", "first_random", "census")}
    content = from_manifest(FitContent, first_release)
    assert (content.position.epoch, content.step.done, content.rows, content.first_random) == (3, 9, {}, None)


def test_a_tracked_loop_resumes_at_its_checkpoint(tmp_path, worker):
    def attempt(number, until):
        worker(attempt=number, checkpoint_every=("steps", 2))
        total, seen = tf.Variable(0), []
        for step in range(begun := tflaunch.track(total=total, seen=seen), until):
            total.assign_add(step)
            seen.append(step)
            tflaunch.progress(loss=1.0)
        saver().wait()
        return begun, int(total), seen, run.progress.step

    assert [attempt(0, 3), attempt(1, 5)] == [(0, 3, [0, 1, 2], 3), (2, 10, [0, 1, 2, 3, 4], 5)]
    manifest = newest_manifest(tmp_path)
    assert manifest.keys() == STORED | {"count", "plain", "reports", "sharing"}
    del manifest["sharing"]  # which the first release did not write
    content = from_manifest(LoopContent, manifest)
    assert (content.count, content.sharing) == (4, {})
