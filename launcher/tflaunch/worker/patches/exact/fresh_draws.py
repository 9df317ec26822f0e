"""Under a global seed, random ops in a dataset's functions repeat their sequence in every epoch.

A script that sets no seed expects new augmentation in each epoch, and the run's seed must not take that away. Its
draws are therefore mixed with the number of the pass. A script that seeds TensorFlow itself is left alone.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_random_ops

from tflaunch.worker.core import strategy
from tflaunch.worker.core.patching import wrap
from tflaunch.worker.patches.exact.random_draws import STATEFUL, with_seed
from tflaunch.worker.step import pipelines

_script_has_seeded = False
_in_use = False


def install() -> None:
    wrap(context, "set_global_seed", _note_seed)
    for name in STATEFUL:
        wrap(gen_random_ops, name, partial(_draw, name))
    wrap(iterator_ops.OwnedIterator, "_create_iterator", _begin_pass)


def _note_seed(original: Any, seed: Any) -> None:
    global _script_has_seeded
    _script_has_seeded = True
    original(seed)


def _dataset_function() -> Any:
    graph, found = tf.compat.v1.get_default_graph(), None
    while graph.building_function:
        found = graph if graph.name.startswith("Dataset_") else found
        graph = graph.outer_graph
    return found


def _draw(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _in_use
    graph = None if _script_has_seeded or tf.executing_eagerly() else _dataset_function()
    if graph is None:
        return original(*args, **kwargs)
    if not hasattr(graph, "tflaunch_pass"):
        with strategy.outside_trace(), tf.device("CPU:0"):
            graph.tflaunch_pass, _in_use = tf.Variable(0, dtype=tf.int64, trainable=False), True
    seeds = {key: kwargs.get(key) or 0 for key in ("seed", "seed2")}
    drawn = tf.raw_ops.RandomUniformInt(
        shape=tf.zeros([0], tf.int32), minval=tf.constant(0, tf.int64), maxval=tf.constant(2**62), **seeds
    )
    return with_seed(name, tf.stack([drawn, graph.tflaunch_pass]), *args, **kwargs)


def _begin_pass(original: Any, self: Any, dataset: Any) -> None:
    if _in_use and tf.executing_eagerly():
        for stage in pipelines.stages(dataset):
            for graph in pipelines.graphs(stage):
                if hasattr(graph, "tflaunch_pass"):
                    graph.tflaunch_pass.assign_add(1)
    original(self, dataset)
