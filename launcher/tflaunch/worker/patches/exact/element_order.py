"""Making every worker's tf.data pipeline give its elements in the order of one process.

An op's own setting beats the dataset's options, so it is set on the ops.
"""

from typing import Any

import tensorflow as tf

from tflaunch.worker.core.runtime import run


def in_order(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "deterministic": "true"})


def fix_cycle_length(original: Any, dataset: Any, captured: Any, cycle_length: Any, *args: Any, **kwargs: Any) -> Any:
    """Set it to what TensorFlow's ComputeCycleLength gives on the machine where the run was started."""
    if tf.get_static_value(cycle_length) != tf.data.AUTOTUNE:
        return original(dataset, captured, cycle_length, *args, **kwargs)
    cpus, calls = run.settings.training.cpus, int(tf.get_static_value(args[-1]) or 0) if len(args) > 1 else None
    if calls == tf.data.AUTOTUNE:
        cpus = -(-cpus // 3)
    elif calls:
        cpus = min(cpus, calls)
        args = (*args[:-1], tf.constant(cpus, tf.int64))
    return original(dataset, captured, tf.constant(cpus, tf.int64), *args, **kwargs)
