"""Giving every worker the metrics of the whole batch.

Keras's metrics hold sums over rows, so what each worker added in a step is added up before a result is read. Nothing
is known of other metrics, so they are given all workers' rows.
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tflaunch.worker.core.frames import is_from_keras
from tflaunch.worker.core.variables import backing, localize
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.cut import Cut

_CONTAINERS = ("CompileMetrics", "MetricsList")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (tf.is_tensor(value) and value.shape.rank == 0)


def _needs_all_rows(metric: Any, args: Any, kwargs: Any) -> bool:
    if not is_from_keras(type(metric).update_state):
        return True
    function = getattr(metric, "_fn", None)
    if function is None or (is_from_keras(function) and not isinstance(function, keras.losses.Loss)):
        return False
    y_true, y_pred = (*args, *(kwargs[name] for name in ("y_true", "y_pred") if name in kwargs))[:2]
    with cuts.cutting(None):  # a function that returns one number, such as an F1 score, is not a sum over rows
        return _is_scalar(function(y_true, y_pred, **metric._fn_kwargs))


def update_state(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    cut = cuts.current()
    if not cut or type(self).__name__ in _CONTAINERS:
        return original(self, *args, **kwargs)
    localize(self.variables)
    if cut.can_join((args, kwargs)) and _needs_all_rows(self, args, kwargs):
        args, kwargs = tf.nest.map_structure(partial(_averaged, cut), cut.whole((args, kwargs)))
        with cuts.cutting(None):
            return original(self, *args, **kwargs)
    values = (*args, *kwargs.values())
    one_number = bool(values) and _is_scalar(values[0]) and all(value is None for value in values[1:])
    per_batch = one_number and isinstance(self, keras.metrics.Mean)
    return _add_up_change(cut, self, lambda: original(self, *args, **kwargs), per_batch)


def _averaged(cut: Cut, leaf: Any) -> Any:
    return cut.average(leaf) if _is_scalar(leaf) and tf.is_tensor(leaf) and leaf.dtype.is_floating else leaf


def _add_up_change(cut: Cut, metric: Any, update: Any, per_batch: bool) -> Any:
    """Update by all workers' changes. A mean of one number per batch, such as the loss, takes their average."""
    before = {id(variable): backing(variable).read_value() for variable in metric.variables}
    with cuts.cutting(None):
        returned = update()
    variables = [backing(variable) for variable in metric.variables]
    if len(variables) > len(before):  # built by this call: the trace has no read of what came before
        cut.notes.must_retrace = True
    starts = [before.get(id(variable), tf.zeros_like(backing(variable))) for variable in metric.variables]
    changes = [own.read_value() - start for own, start in zip(variables, starts, strict=True)]
    for own, start in zip(variables, starts, strict=True):
        own.assign(start, read_value=False)

    def finish(sums: list[Any]) -> None:
        for own, total in zip(variables, sums, strict=True):
            own.assign_add(tf.cast(total, own.dtype), read_value=False)

    cut.add_up_later([cut.weighted(change) if per_batch else cut.if_real(change) for change in changes], finish)
    return returned


def result(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    cut = cuts.current()
    if not cut:
        return original(self, *args, **kwargs)
    cut.flush()
    with cuts.cutting(None):
        value = original(self, *args, **kwargs)
    cut.notes.agreed += tf.nest.flatten(value)
    return value


def reset_state(original: Any, self: Any) -> Any:
    if cut := cuts.current():
        cut.flush()
    return original(self)
