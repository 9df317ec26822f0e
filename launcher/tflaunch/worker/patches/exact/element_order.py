"""With `deterministic=False` each worker would batch different rows, and cutting would drop some and double others.

An op's own setting beats the dataset's options, so it is set on the ops. The order of an `interleave` also follows
its cycle length, which by default follows the number of cores, and workers have other cores than one process.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from tflaunch.worker.core.patching import wrap
from tflaunch.worker.core.runtime import run

_OPS = {
    gen_dataset_ops: ("parallel_map_dataset_v2", "parallel_interleave_dataset_v4", "parallel_batch_dataset"),
    gen_experimental_dataset_ops: ("legacy_parallel_interleave_dataset_v2", "parse_example_dataset_v2"),
}


def install() -> None:
    for module, names in _OPS.items():
        for name in names:
            wrap(module, name, _in_order)
    for name in ("interleave_dataset", "parallel_interleave_dataset_v4"):
        wrap(gen_dataset_ops, name, _fix_cycle_length)


def _in_order(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "deterministic": "true"})


def _fix_cycle_length(original: Any, dataset: Any, captured: Any, cycle_length: Any, *args: Any, **kwargs: Any) -> Any:
    """To what TensorFlow's ComputeCycleLength gives on the machine where the run was started."""
    if tf.get_static_value(cycle_length) != tf.data.AUTOTUNE:
        return original(dataset, captured, cycle_length, *args, **kwargs)
    cpus, calls = run.settings.training.cpus, int(tf.get_static_value(args[-1]) or 0) if len(args) > 1 else None
    if calls == tf.data.AUTOTUNE:
        cpus = -(-cpus // 3)
    elif calls:
        cpus = min(cpus, calls)
        args = (*args[:-1], tf.constant(cpus, tf.int64))
    return original(dataset, captured, tf.constant(cpus, tf.int64), *args, **kwargs)
