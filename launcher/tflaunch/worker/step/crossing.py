"""Passing tensors between code that sees the whole batch and a call that sees this worker's rows.

Two operations do it, and each is the other's gradient: `take` keeps the own rows, and `gather` joins all workers' rows.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import masking

from tflaunch.worker.core import collectives
from tflaunch.worker.core.collectives import Tensor
from tflaunch.worker.core.runtime import run
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.cut import CallCut, Cut
from tflaunch.worker.step.plan import CannotCut

Call = Callable[..., Any]


def has_dimensions(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.ndim > 0
    return isinstance(leaf, tf.Tensor | tf.RaggedTensor | tf.SparseTensor) and bool(leaf.shape.rank)


def first_with_rows(structure: Any) -> Any:
    """The tensor whose first dimension gives the rows of a call, or None."""
    return next(filter(has_dimensions, keras.tree.flatten(structure)), None)


def is_worth_cutting(layer: Any, inputs: Any) -> bool:
    """A layer that is not built yet must see the shapes of one process."""
    first = first_with_rows(inputs)
    return first is not None and first.shape[0] != 0 and layer.built and bool(layer.weights)


def on_own_rows(whole: Cut, layer: Any, call: Call, args: Any, kwargs: Any) -> Any:
    """Make a call on this worker's rows, from code that has them all."""
    first = first_with_rows((args, kwargs))
    cut = CallCut.within(whole, cuts.count_rows(first))
    args, kwargs = _Side(cut, layer, "in").to_own((args, kwargs))
    with cuts.cutting(cut):
        outputs = call(*args, **kwargs)
    cut.flush()
    return _Side(cut, layer, "out").to_whole(outputs)


def on_all_rows(cut: CallCut, layer: Any, call: Call, args: Any, kwargs: Any) -> Any:
    """Make a call on all workers' rows, from code that has its own."""
    inputs = _Side(cut, layer, "in")
    args, kwargs = inputs.to_whole((args, kwargs))
    with cuts.cutting(cut.outer):
        outputs = call(*args, **kwargs)
    return _Side(cut, layer, "out", may_have_rows=inputs.had_rows).to_own(outputs)


class _Side:
    """The inputs or the outputs of one call."""

    def __init__(self, cut: CallCut, layer: Any, side: str, *, may_have_rows: bool = True) -> None:
        self._cut, self._name, self._may_have_rows = cut, f"{cut.key_of(layer)} {side}", may_have_rows
        self.had_rows = False

    def to_own(self, structure: Any) -> Any:
        return self._convert(structure, self._cut.rows, take, _share)

    def to_whole(self, structure: Any) -> Any:
        return self._convert(structure, self._cut.size, _gather_output, lambda cut, leaf: leaf)

    def _convert(self, structure: Any, rows: Any, with_rows: Call, without: Call) -> Any:
        converted: dict[int, Any] = {}  # attention is given the same tensor several times
        leaves = keras.tree.flatten(structure)
        for number, leaf in enumerate(leaves):
            if id(leaf) not in converted:
                has_rows = self._has_rows(number, leaf, rows)
                self.had_rows |= has_rows
                converted[id(leaf)] = (with_rows if has_rows else without)(self._cut, leaf)
                if tf.is_tensor(leaf) and (mask := masking.get_keras_mask(leaf)) is not None:
                    masking.set_keras_mask(converted[id(leaf)], with_rows(self._cut, mask) if has_rows else mask)
                if has_rows and (logits := cuts.logits_of(leaf)) is not None:
                    converted[id(leaf)]._keras_logits = with_rows(self._cut, logits)
        return keras.tree.map_structure(lambda leaf: converted.get(id(leaf), leaf), structure)

    def _has_rows(self, number: int, leaf: Any, rows: Any) -> bool:
        if isinstance(leaf, tf.Tensor) and leaf.shape.rank is None:
            self._cut.give_up(f"a tensor that goes in or out of {self._name.split()[0]} has no known rank")
        if not has_dimensions(leaf) or not self._may_have_rows:
            return False
        # The check's rows tell a size that only happens to be that of the real batch.
        name, rowless = f"{self._name} {number}", self._cut.plan.rowless
        if name in rowless:
            return False
        fits = leaf.shape[0] is None or (isinstance(rows, int) and leaf.shape[0] == rows)
        if not fits and cuts.rehearsal():
            rowless.append(name)
        return fits


def take(cut: CallCut, whole: Any) -> Any:
    if isinstance(whole, np.ndarray) and isinstance(cut.size, int):
        return whole[cut.start : cut.start + cut.size]
    if not _has_gradient(whole):
        return cuts.take_rows(whole, cut.start, cut.size)

    @tf.custom_gradient
    def taken(tensor: Tensor) -> tuple[Tensor, Call]:
        def gradient(own: Any) -> Tensor:
            return gather(cut, tf.convert_to_tensor(own) / run.world)

        return cuts.take_rows(tensor, cut.start, cut.size), gradient

    return taken(whole)


def gather(cut: CallCut, own: Tensor) -> Tensor:
    def join(tensor: Tensor) -> Tensor:
        with collectives.compiled(False):  # the sizes in between are known only when the step runs
            joined = collectives.concatenate(tensor, cut.all_counts)
            return tf.ensure_shape(joined, [cut.rows if isinstance(cut.rows, int) else None, *tensor.shape[1:]])

    @tf.custom_gradient
    def gathered(tensor: Tensor) -> tuple[Tensor, Call]:
        return join(tensor), lambda whole: cut.to_own_gradient(take(cut, tf.convert_to_tensor(whole)))

    return gathered(own) if _has_gradient(own) else join(own)


def _gather_output(cut: CallCut, own: Any) -> Tensor:
    if not isinstance(own, tf.Tensor) or not (own.dtype.is_floating or own.dtype.is_integer or own.dtype.is_bool):
        raise CannotCut("only dense tensors of real numbers can be gathered")
    if tf.executing_eagerly() or not own.shape[1:].is_fully_defined():
        # An exchange of unequal sizes would never end. They differ where a layer pads to its longest row.
        with collectives.compiled(False):
            inner = tf.shape(own, tf.int64)[1:]
            shapes = tf.reshape(collectives.line_up(tf.concat([inner, [0]], 0)), [run.world, -1])
            same = tf.debugging.assert_equal(shapes, shapes[:1], "the workers' outputs differ in shape")
            with tf.control_dependencies([] if same is None else [same]):
                own = tf.identity(own)
    return gather(cut, own)


def _share(cut: CallCut, whole: Any) -> Any:
    """A value that every worker's rows use. Each worker finds only a part of its gradient."""
    if not _has_gradient(whole):
        return whole

    @tf.custom_gradient
    def shared(tensor: Tensor) -> tuple[Tensor, Call]:
        return tf.identity(tensor), cut.outer.average

    return shared(whole)


def _has_gradient(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating
