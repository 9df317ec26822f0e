"""This worker's part of one batch.

One rule ties the corrections together. A worker's loss, gradients and logs are *estimates of the global ones*, made
from its own rows, and the global value is their average, weighted by rows. A mean over rows obeys the rule unaided,
which is why added losses and custom steps need no help. Whatever does not obey it is corrected until it does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from keras.src.backend.common import masking

from tflaunch.worker.core import collectives, strategy
from tflaunch.worker.core.collectives import Tensor
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import run


@dataclass
class CutPlan:
    """What the gradient check has learned about a step. Checkpoints hold it, so each field needs a default."""

    in_blocks: bool = False  # whether a draw for k times the rows is k batches end to end, or k values for each row
    fixed: list[list[int]] = field(default_factory=list)  # shapes whose first dimension is not the batch
    # For each table with a shared lookup: its place among the weights, and for each gradient which lookups are shared.
    lookups: list[Any] | None = None
    uncut: bool = False  # whether every worker runs the whole batch
    checks: int = 0  # of a validation: how many of the training's checks it has followed
    validation: dict[str, Any] = field(default_factory=dict)  # of a training: the plan of its validation

    def give_up_cutting(self, reason: str, *, trains: bool) -> None:
        if not self.uncut:
            self.uncut, what = True, "training" if trains else "validation"
            run.notice(
                f"{reason}, so every worker runs the whole batch in {what}. That gives the result of one process, "
                f"but {what} is no faster than there, and each worker needs the memory for a whole batch"
            )


@dataclass
class Rehearsal:
    """An eager run of the step that must leave no trace."""

    same_noise: bool = False  # give all rows the same random values
    whole_draws: list[list[int]] | None = None  # the shapes drawn for the uncut batch
    draws: list[list[int]] = field(default_factory=list)
    gradients: list[tuple[Any, Tensor]] = field(default_factory=list)
    built: bool = False
    slices: dict[int, list[list[int]]] = field(default_factory=dict)  # by table, gradient and lookup: how many
    unbuild: ExitStack | None = None  # optimizers run only if this is given, and stay built until it is closed
    at_end: ExitStack = field(default_factory=ExitStack)
    before: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # the variables to put back
    updating: bool = False
    trained: list[int] = field(default_factory=list)  # the ids of the variables that optimizers were given
    updated: list[Any] = field(default_factory=list)  # the optimizers' variables


@dataclass
class Notes:
    """What the corrections remember during one step. Each field has one writer, named first."""

    # batch_norm: by their ids, the variables that each worker sets from its own rows, to be averaged after the step
    local_state: dict[int, Any] = field(default_factory=dict)
    joined: set[int] = field(default_factory=set)  # gradients: the ids of the variables whose gradients are global
    gradients_of: list[int] = field(default_factory=list)  # lookups: a table's id for each gradient taken of it
    in_compiled_loss: bool = False  # losses: whether the loss given to `compile` is being computed
    needs_all_rows: bool = False  # losses: whether the loss just computed reduces the batch itself
    whole_loss: bool = False  # losses: whether a loss has been computed on all workers' rows
    agreed: list[Tensor] = field(default_factory=list)  # metrics: the logs that are already the same on all workers
    must_retrace: bool = False  # metrics: whether a metric has made variables in this trace


def share_of_rows(count: Any, rows: Any) -> Any:
    """A worker's weight. A batch rarely divides evenly, and 1/N would give the rows of a short part more say."""
    return count / rows


class Cut:
    """Which of a batch's `rows` are this worker's, and the ways to join its results with the others'.

    Sizes are ints where the trace knows the batch size, and tensors otherwise.
    """

    def __init__(
        self, rows: Any, start: Any, count: Any, plan: CutPlan, *, same_batch: bool, already_cut: bool = False
    ) -> None:
        self.rows, self.count, self.plan = rows, count, plan
        self.same_batch = same_batch  # whether all workers cut from one batch, so that their shapes agree
        self.already_cut = already_cut  # whether the batch holds only this worker's rows
        # A worker without rows takes one at weight 0. An empty batch would give NaN, or crash.
        known = isinstance(count, int)
        self.size = max(count, 1) if known else tf.maximum(count, 1)
        self.start = min(start, rows - 1) if known else tf.minimum(start, rows - 1)
        self.weight = tf.cast(share_of_rows(count, rows), tf.float32) * tf.cast(count > 0, tf.float32)
        self.inverse = tf.math.divide_no_nan(1.0, self.weight)
        self.graph = collectives.current_graph()
        self.model: Any = None  # whose step it is
        self.is_stock = False  # whether that is Keras's own step
        self.updates: list[Callable[[], object]] | None = None  # for the end of the step, if they may wait until then
        self.notes = Notes()
        self._pending: list[tuple[Sequence[Tensor], Callable[[list[Tensor]], object]]] = []

    @classmethod
    def evenly(cls, rows: Any, plan: CutPlan, *, same_batch: bool = True) -> Cut:
        if plan.uncut:  # all run every row, and only the chief's count. So they agree where rounding differs too.
            cut = cls(rows, 0 * rows, rows * int(run.is_chief), plan, same_batch=True)
            cut.size, cut.weight, cut.inverse = rows, tf.constant(float(run.is_chief)), tf.constant(1.0)
            return cut
        each, extra = rows // run.world, rows % run.world
        if isinstance(rows, int):
            start, count = run.rank * each + min(run.rank, extra), each + (run.rank < extra)
        else:
            start, count = run.rank * each + tf.minimum(run.rank, extra), each + tf.cast(run.rank < extra, tf.int32)
        return cls(rows, start, count, plan, same_batch=same_batch)

    def begin_step(self, model: Any, *, is_stock: bool, defers_updates: bool) -> None:
        self.model, self.is_stock, self.updates = model, is_stock, [] if defers_updates else None

    @property
    def at_top_level(self) -> bool:
        """Whether this is no nested function or branch, whose tensors cannot wait for the end of the step."""
        return self.graph is collectives.current_graph()

    def weighted(self, value: Tensor) -> Tensor:
        """This worker's part of the average over workers."""
        wide = tf.cast(value, tf.float64 if value.dtype == tf.float64 or not value.dtype.is_floating else tf.float32)
        return tf.math.multiply_no_nan(wide, tf.cast(self.weight, wide.dtype))

    def if_real(self, value: Tensor) -> Tensor:
        """Zero on a worker that has no rows of its own."""
        if isinstance(self.count, int):
            return value if self.count else tf.zeros_like(value)
        return tf.where(self.count > 0, value, tf.zeros_like(value))

    def unweighted(self, value: Tensor) -> Tensor:
        """Turn a sum over this worker's rows into an estimate of the sum over all."""
        return value * tf.cast(self.inverse, value.dtype)

    def average(self, value: Tensor) -> Tensor:
        """The global value. Under the rule above, the gradient of an average is the average of the gradients."""

        @tf.custom_gradient
        def averaged(own: Tensor) -> tuple[Tensor, Any]:
            (total,) = collectives.add_up_all([self.weighted(own)], alike=self.same_batch)
            return tf.cast(total, own.dtype), self.average

        return averaged(tf.convert_to_tensor(value))

    def counts(self, tensors: Sequence[Tensor]) -> Tensor:
        """The rows that each worker holds of each tensor, as [tensor, rank]."""
        own = tf.stack([tf.shape(tensor)[0] for tensor in tensors]) * tf.cast(self.count > 0, tf.int32)
        counts = collectives.line_up(tf.cast(own, tf.int64))
        return tf.transpose(tf.cast(tf.reshape(counts, [run.world, len(tensors)]), tf.int32))

    def whole(self, structure: Any) -> Any:
        """All workers' rows of each tensor, with their masks. Gradients flow back to this worker's own rows."""
        leaves = tf.nest.flatten(structure)
        masks = [masking.get_keras_mask(leaf) if _has_rows(leaf) else None for leaf in leaves]
        parts = [part for part in (*leaves, *masks) if _has_rows(part)]
        counts = self.counts(parts) if parts else None
        joined = {id(part): self._join(part, counts[index]) for index, part in enumerate(parts)}  # type: ignore[index]
        for leaf, mask in zip(leaves, masks, strict=True):
            if mask is not None:
                masking.set_keras_mask(joined[id(leaf)], joined[id(mask)])
        return tf.nest.map_structure(lambda leaf: joined.get(id(leaf), leaf), structure)

    def can_join(self, structure: Any) -> bool:
        tensors = [leaf for leaf in tf.nest.flatten(structure) if tf.is_tensor(leaf)]
        return self.same_batch and all(isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string for leaf in tensors)

    def _join(self, own: Tensor, counts: Tensor) -> Tensor:
        joined = collectives.concatenate(tf.stop_gradient(own), counts)
        if own.dtype.is_floating:
            zeros = self.unweighted(own - tf.stop_gradient(own))[: counts[run.rank]]
            edges = [[tf.reduce_sum(counts[: run.rank]), tf.reduce_sum(counts[run.rank + 1 :])]]
            joined = tf.stop_gradient(joined) + tf.pad(zeros, edges + [[0, 0]] * (own.shape.rank - 1))
        return tf.ensure_shape(joined, [None, *own.shape[1:]])

    def add_up_later(self, tensors: Sequence[Tensor], then: Callable[[list[Tensor]], object]) -> None:
        """Give `then` the sums at the next `flush`. A small exchange costs as much as a large one."""
        self._pending.append((tensors, then))
        if not self.at_top_level:
            self._exchange([self._pending.pop()])

    def flush(self) -> None:
        if self.at_top_level and self._pending:
            pending, self._pending = self._pending, []
            self._exchange(pending)

    def _exchange(self, pending: list[Any]) -> None:
        sums = collectives.add_up_all([tensor for tensors, _ in pending for tensor in tensors], alike=self.same_batch)
        with cutting(None):
            for tensors, then in pending:
                then(sums[: len(tensors)])
                del sums[: len(tensors)]


def _has_rows(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and bool(value.shape.rank)


def take_rows(tensor: Any, start: Any, size: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        rest = tf.cast(tensor.dense_shape[1:], tf.int64)
        begin = tf.concat([tf.cast([start], tf.int64), tf.zeros_like(rest)], 0)
        part = tf.sparse.slice(tensor, begin, tf.concat([tf.cast([size], tf.int64), rest], 0))
    elif tensor.shape.rank == 0:
        return tensor
    else:
        part = tensor[start : start + size]
    if not isinstance(part, tf.RaggedTensor) and tensor.shape.rank:
        part.set_shape([size if isinstance(size, int) else None, *tensor.shape[1:]])
    return part


def count_rows(tensor: Any) -> Any:
    if tensor.shape.rank and tensor.shape[0] is not None:
        return int(tensor.shape[0])
    return tf.cast(tensor.nrows(), tf.int32) if isinstance(tensor, tf.RaggedTensor) else tf.shape(tensor)[0]


_cut, _rehearsal = Local[Cut | None](None), Local[Rehearsal | None](None)
current, cutting = _cut.get, _cut.set
rehearsal, rehearsing = _rehearsal.get, _rehearsal.set


@contextmanager
def in_step(cut: Cut | None) -> Iterator[None]:
    """Run code as a step sees the world: as one process, with this cut."""
    with strategy.suspended(as_one=True), cutting(cut):
        yield
