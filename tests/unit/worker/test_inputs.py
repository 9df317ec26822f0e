"""What the worker learns from a tf.data pipeline, and how it shards one."""

import pytest
import tensorflow as tf

from tflaunch.worker.checks import guard
from tflaunch.worker.step import inputs, pipelines
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.pipelines import Traits


def noisy(x):
    return tf.cast(x, tf.float32) + tf.random.uniform([])


@pytest.mark.parametrize(
    ("make", "traits"),
    [
        (lambda data: data.shuffle(4).batch(2), Traits(forgetful=True, shuffles=True)),
        (lambda data: data.cache().repeat(), Traits(caches=True)),
        (lambda data: data.map(noisy), Traits(varies=True, forgetful=True)),
        (lambda data: data.map(noisy, num_parallel_calls=2), Traits(varies=True, races=True, forgetful=True)),
        (lambda data: data.map(lambda x: tf.numpy_function(abs, [x], tf.int64)), Traits(varies=True, runs_python=True)),
    ],
)
def test_the_traits_of_a_pipeline(make, traits):
    assert pipelines.examine(make(tf.data.Dataset.range(4))) == traits


def test_shards_hold_each_row_once_and_add_up_to_the_batch_size(worker, patched):
    def batches(rank):
        worker(rank=rank, world=3, input="shard")
        with patched():
            part, is_own = inputs.resolve(tf.data.Dataset.range(20).map(lambda x: 2 * x).batch(4), may_shard=True)
        assert is_own
        return list(part.as_numpy_iterator())

    parts = [batches(rank) for rank in range(3)]
    assert sorted(row for part in parts for batch in part for row in batch) == list(range(0, 40, 2))
    assert [len(part[0]) for part in parts] == [2, 1, 1]


def test_only_augmented_inputs_may_differ_between_workers():
    def fingerprint(x, y, **traits):
        return guard.fingerprint_batch(Batch.of((tf.constant([x]), tf.constant([y]))), Traits(**traits))

    assert fingerprint(1, 1).rest != fingerprint(2, 1).rest
    assert (
        fingerprint(1, 1, varies=True).rest
        == fingerprint(2, 1, varies=True).rest
        != fingerprint(1, 2, varies=True).rest
    )
    assert fingerprint(1, 1, varies=True).inputs != fingerprint(2, 1, varies=True).inputs
