"""Joining the gradients of lookups, which stay slices.

The gradient of a lookup has one slice for each index, and optimizers square and clip the slices one by one.
Where the indices follow the rows, the workers' slices laid end to end are those of one process. Where a lookup is
shared by the whole batch, as positions are, each worker holds a part of every slice, and the parts must be added first.
Neither shapes nor values tell the two apart, so `shared_lookups.find` tries the step out.
Where the step sees the whole batch, the lookups in a cut call follow the rows, and all others are shared.
"""

import itertools
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from tflaunch.worker.core import collectives
from tflaunch.worker.core.collectives import Tensor
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import backing, is_variable, name_of
from tflaunch.worker.loops import tape_loops
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.cut import Cut

# These are noted on a tensor of indices, which stays the same when a gradient is cast, scaled or clipped.
_TURN = "_tflaunch_turn"  # when the lookup was made
_PARTS = "_tflaunch_parts"  # the indices of each lookup, where a table has several
_SHARED = "_tflaunch_shared"  # whether each of them is shared

_OUTSIDE_CALLS = -1  # the turn of a lookup between the cut calls of an eager loop

_GATHERS = ("GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd")
_turns = itertools.count(1)


def note_turn(original: Any, *args: Any, **kwargs: Any) -> Any:
    cut, rehearsal = cuts.innermost(), cuts.rehearsal()
    if len(args) > 1 and (cut or rehearsal):
        args = (args[0], tf.identity(args[1]), *args[2:])
        setattr(args[1], _TURN, turn := next(_turns))
        if cut and cut.is_whole:
            cut.notes.whole_lookups[turn] = not cut.at_top_level
        if rehearsal and rehearsal.trail:
            rehearsal.trail.note_lookup(turn, is_cut=bool(cuts.current()))
    elif len(args) > 1 and tape_loops.is_recording():
        args = (args[0], tf.identity(args[1]), *args[2:])
        setattr(args[1], _TURN, _OUTSIDE_CALLS)
    return original(*args, **kwargs)


def pass_on_turn(original: Any, registry: Any, name: str) -> Any:
    function = original(registry, name)
    if registry is not ops._gradient_registry or name not in _GATHERS:
        return function

    def gradient(op: Any, *grads: Any) -> Any:
        result = function(op, *grads)
        if isinstance(result[0], tf.IndexedSlices):
            setattr(result[0].indices, _TURN, getattr(op.inputs[1], _TURN, 0))
        return result

    return gradient


def _parts(slices: Any) -> list[Tensor]:
    return getattr(slices.indices, _PARTS, [slices.indices])


def note_parts(original: Any, grads: list[Any]) -> Any:
    total = original(grads)
    if isinstance(total, tf.IndexedSlices) and len(grads) > 1:
        setattr(total.indices, _PARTS, [part for slices in grads if slices is not None for part in _parts(slices)])
    return total


def note_gradients(original: Any, self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    gradients, cut, rehearsal = original(self, target, sources, *args, **kwargs), cuts.of_step(), cuts.rehearsal()
    if not cut and not rehearsal:
        return gradients
    for source, slices in zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False):
        if not isinstance(slices, tf.IndexedSlices) or not is_variable(source):
            continue
        if rehearsal:
            parts = sorted(_parts(slices), key=_turn)
            rehearsal.slices.setdefault(id(backing(source)), []).append([part.shape[0] for part in parts])
            if rehearsal.trail:
                rehearsal.trail.note_slices({_turn(part): part.shape[0] for part in parts})
        if cut:
            mark(cut, source, slices)
    return gradients


def _turn(indices: Tensor) -> int:
    return getattr(indices, _TURN, 0)


def mark(cut: Cut, table: Any, slices: Any) -> None:
    """Note for `join` what the plan says of this gradient."""
    if not isinstance(slices, tf.IndexedSlices) or hasattr(slices.indices, _SHARED):
        return
    if cut.is_whole and not cut.plan.uncut:
        turns = list(map(_turn, _parts(slices)))
        if not all(turns) and any(cut.notes.whole_lookups.values()):
            cut.give_up(f"the lookups in {name_of(table)} cannot be told apart")
        is_whole = cut.notes.cut_tables is not None and id(backing(table)) not in cut.notes.cut_tables
        whole = {_OUTSIDE_CALLS, *cut.notes.whole_lookups, *[0] * is_whole}
        setattr(slices.indices, _SHARED, [turn in whole for turn in turns])
    if cut.is_whole or not cut.plan.lookups:
        return
    places = {id(backing(weight)): place for place, weight in enumerate(cut.model.weights)}
    if learned := dict(cut.plan.lookups).get(places.get(id(backing(table)))):
        turns = list(map(_turn, _parts(slices)))
        kinds = _next_kinds(cut, table, learned, turns)
        setattr(slices.indices, _SHARED, [kinds[sorted(turns).index(turn)] for turn in turns])


def _next_kinds(cut: Cut, table: Any, learned: list[list[bool]], turns: list[int]) -> list[bool]:
    """Which lookups are shared. A trace need not show them all: a nested tf.function gives its slices as one."""
    key, seen = id(backing(table)), cut.notes.gradients_of
    kinds = learned[min(seen.count(key), len(learned) - 1)]
    seen.append(key)
    if len(kinds) == len(turns) and all(turns):
        return kinds
    if len(set(kinds)) > 1:
        cut.give_up(f"the lookups in {name_of(table)} cannot be told apart")
    return [all(kinds)] * len(turns)


def join(cut: Cut, own: Any, counts: Tensor) -> Any:
    """The slices of one process, from this worker's and the number that each worker has."""
    values, shared = collectives.concatenate(cut.weighted(own.values), counts), getattr(own.indices, _SHARED, [])
    if not any(shared):
        indices = collectives.concatenate(own.indices, counts)
    else:
        with collectives.compiled(False):  # the number of slices is known only when the step runs
            labels = [
                tf.fill(tf.shape(part), number if is_shared else -1)
                for number, (part, is_shared) in enumerate(zip(_parts(own), shared, strict=True))
            ]
            pairs = tf.stack([tf.cast(own.indices, tf.int64), tf.cast(tf.concat(labels, 0), tf.int64)], 1)
            indices, labels = tf.unstack(collectives.concatenate(pairs, counts), axis=1)
            values, indices = _add_shared(values, indices, labels, len(shared), counts)
    return tf.IndexedSlices(tf.cast(values, own.dtype), tf.cast(indices, own.indices.dtype), own.dense_shape)


def _add_shared(values: Tensor, indices: Tensor, labels: Tensor, lookups: int, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Add the n-th slice of an index in a shared lookup to the other workers' n-th. A label of -1 marks a row's own.

    Matching by index also serves where the workers' lookups differ, as those of a batch's distinct ids do.
    """
    total = tf.size(indices, tf.int64)
    entries = indices * (lookups + 1) + labels + 1
    repeats = tf.concat([_repeats(part) for part in tf.split(entries, counts, num=run.world)], 0)
    keys, places = tf.unique(tf.where(labels < 0, -1 - tf.range(total), entries * total + repeats))
    sums = tf.zeros(tf.concat([tf.shape(keys), tf.shape(values)[1:]], 0), values.dtype)
    # One worker at a time, so that the order of summation is the same on every device.
    for where, part in zip(*(tf.split(both, counts, num=run.world) for both in (places, values)), strict=True):
        sums = tf.tensor_scatter_nd_add(sums, where[:, None], part)
    sums = tf.ensure_shape(sums, [None, *values.shape[1:]])
    return sums, tf.math.unsorted_segment_max(indices, places, tf.size(keys))


def _repeats(numbers: Tensor) -> Tensor:
    """How often each number has come before."""
    order = tf.argsort(numbers, stable=True)
    ordered = tf.gather(numbers, order)
    repeats = tf.range(tf.size(numbers)) - tf.searchsorted(ordered, ordered)
    return tf.cast(tf.gather(repeats, tf.math.invert_permutation(order)), tf.int64)
