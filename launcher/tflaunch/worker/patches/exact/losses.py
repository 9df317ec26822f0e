"""Correcting losses that are not a plain mean over rows.

A sum is scaled up. A mean over unmasked steps or over sample weights needs the global divisor. A loss that reduces the
batch itself, as Dice does, is computed on all workers' outputs.
"""

import inspect
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as loss_module

from tflaunch.worker.core.frames import caller
from tflaunch.worker.step import cut as cuts


def reduce(
    original: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: Any = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = original(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
    if not (cut := cuts.current()):
        return loss
    unreduced = reduction in (None, "none")
    if not len(values.shape) or (unreduced and cut.notes.in_compiled_loss):
        cut.notes.needs_all_rows = True
        return loss
    if unreduced:
        return loss
    if reduction == "sum":
        return cut.unweighted(loss)
    if reduction == "mean_with_sample_weight":
        divisor = loss_module.apply_mask(sample_weight, mask, dtype=loss.dtype, reduction=reduction)
        if divisor is not None and not tf.convert_to_tensor(divisor).shape.rank:
            return cut.unweighted(loss)  # the weight cancels, and a sum is left
    else:
        divisor = mask
    if divisor is None and not cut.same_batch and len(values.shape) > 1 and None in values.shape[1:]:
        divisor = tf.ones_like(values)  # each worker pads to its own length
    if divisor is None:
        return loss
    share = cut.unweighted(tf.reduce_sum(tf.cast(divisor, tf.float32)))
    return loss * tf.cast(tf.math.divide_no_nan(share, cut.average(share)), loss.dtype)


def call(original: Any, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    loss, cut = original(self, y_true, y_pred, sample_weight), cuts.current()
    inputs = (y_true, y_pred, sample_weight)
    if not cut or not cut.notes.needs_all_rows:
        return loss
    cut.notes.needs_all_rows = False
    if not cut.can_join(inputs):
        return loss
    inputs = cut.whole(inputs)
    cut.notes.whole_loss = True
    with cuts.cutting(None):
        return original(self, *inputs)


def call_compiled(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    cut = cuts.current()
    if cut and cut.plan.whole_loss and cut.can_join((args, kwargs)):
        args, kwargs = cut.whole((args, kwargs))
        cut.notes.whole_loss = True
        with cuts.cutting(None):
            return original(self, *args, **kwargs)
    notes = cut.notes if cut else cuts.Notes()
    notes.in_compiled_loss = True
    try:
        return original(self, *args, **kwargs)
    finally:
        notes.in_compiled_loss = False


def add(original: Any, self: Any, loss: Any) -> None:
    """An added loss is taken for a mean over rows, unless the check has found it to be a sum."""
    cut, added = cuts.current(), len(self._losses)
    original(self, loss)
    if not cut:
        return
    for number, own in enumerate(self._losses[added:], added):
        if cut.outer.is_whole:
            self._losses[number] = cut.average(own)
        elif cut.plan.summed and f"{cut.key_of(self)} {number}" in cut.plan.summed:
            self._losses[number] = cut.unweighted(own)


def average_over_given_size(
    original: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
) -> Any:
    loss, cut = original(per_example_loss, sample_weight, global_batch_size), cuts.current()
    return cut.unweighted(loss) if cut and global_batch_size is not None else loss


def sums_activity() -> bool:
    """Whether Keras adds an activity regularizer's sum over the batch, and not its mean."""
    return "batch_size" not in inspect.unwrap(keras.layers.Layer.__call__).__code__.co_varnames


def add_activity(original: Any, self: Any, loss: Any) -> None:
    cut = cuts.current()
    is_activity = cut and caller().f_globals.get("__name__") == keras.layers.Layer.__module__
    original(self, cut.unweighted(loss) if cut and is_activity else loss)
