"""Sharing out an eager GradientTape loop. The script sees whole batches, and the calls of layers under a tape are cut.

A call is cut once every worker has made it, from the same lines, between two updates.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tflaunch.worker.core.frames import call_site, error_and_line
from tflaunch.worker.core.generators import PythonDraws
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.variables import backing
from tflaunch.worker.identity import agreement
from tflaunch.worker.identity.description import digest
from tflaunch.worker.loops import loop_steps, traced_loops
from tflaunch.worker.loops.loop_steps import LoopStep
from tflaunch.worker.loops.ways import OF_SHAPES
from tflaunch.worker.step import crossing
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.cut import Cut, WholeCut
from tflaunch.worker.step.plan import CannotCut, CutPlan

_ONE_OF_SEVERAL = "_tflaunch_one_of_several"  # noted on the outputs of a cut call, which no longer depend on each other
_DIFFERENT = "the workers' loops have different data or weights"


@dataclass
class _Tapes:
    cuts: weakref.WeakKeyDictionary[Any, list[Cut]] = field(default_factory=weakref.WeakKeyDictionary)  # by tape
    steps: dict[int, dict[str, LoopStep | None]] = field(default_factory=dict)  # by layer and place; None is never cut


_tapes = per_run(_Tapes)
_in_call = Local(False)


def _recording() -> list[Any]:
    return [tape for tape in list(_tapes().cuts) if tape._recording]


def is_recording() -> bool:
    return tf.executing_eagerly() and bool(_tapes().cuts) and loop_steps.is_plain() and bool(_recording())


def enter_tape(original: Any, self: Any) -> Any:
    if not tf.executing_eagerly():
        traced_loops.note_tape()
    elif loop_steps.are_shared() and loop_steps.is_plain():
        _tapes().cuts.setdefault(self, [])
    return original(self)


def leave_tape(original: Any, self: Any, kind: Any, error: Any, trace: Any) -> Any:
    # A layer may have put its own rows where the script finds them. If the error is the script's, it comes again.
    if isinstance(error, (*OF_SHAPES, CannotCut)) and _tapes().cuts.get(self):
        loop_steps.go_alone(f"with its calls cut, the loop raises {error_and_line(error)}")
    return original(self, kind, error, trace)


def call(layer: Any, whole: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A call of a layer outside any step. `whole` makes it as one process would."""
    if not tf.executing_eagerly():
        return traced_loops.note_call(layer, whole, args, kwargs)
    if _in_call.get() or not is_recording():
        return whole(*args, **kwargs)
    with _in_call.set(True):
        first = crossing.first_with_rows((args, kwargs))
        if not crossing.is_worth_cutting(layer, (args, kwargs)) or int(cuts.count_rows(first)) < run.world:
            return whole(*args, **kwargs)
        place, steps = digest([call_site(), layer.name]), _steps_of(layer)
        if place not in steps and loop_steps.is_agreed(place):
            steps[place] = LoopStep(place, [layer])
        if step := steps.get(place):
            return _cut_call(step, layer, args, kwargs)
        return whole(*args, **kwargs) if place in steps else _observe(place, layer, partial(whole, *args, **kwargs))


def _steps_of(layer: Any) -> dict[str, LoopStep | None]:
    steps = _tapes().steps
    if id(layer) not in steps:
        weakref.finalize(layer, steps.pop, id(layer), None)
    return steps.setdefault(id(layer), {})


def _observe(place: str, layer: Any, whole: Callable[[], Any]) -> Any:
    """The check repeats a call, so one that leaves something in Python is never cut. It may also have left its rows."""

    def attributes() -> list[tuple[Any, int]]:
        values = [value for one in layer._flatten_layers() for name, value in vars(one).items() if name[0] != "_"]
        return [(value, len(value) if isinstance(value, list | dict) else 0) for value in values]

    before, draws = attributes(), PythonDraws()
    outputs, after = whole(), attributes()
    if [(id(value), size) for value, size in before] != [(id(value), size) for value, size in after] or draws.since():
        _steps_of(layer)[place] = None
    else:
        loop_steps.offer(place)
    return outputs


def _cut_call(loop_step: LoopStep, layer: Any, args: Any, kwargs: Any) -> Any:
    step, tapes = loop_step.step, _recording()
    with _paused(tapes):
        batch, rebuild = loop_steps.split((args, kwargs))
        loop_steps.meet_with(loop_step.name, batch.leaves, _DIFFERENT)
        loop_step.take_up()
        loop_step.settle(lambda leaves: _trial(layer, leaves, *rebuild(leaves)), batch)
        loop_step.release()
    step.count += 1
    if step.plan.uncut:
        return layer(*args, **kwargs)
    cut = WholeCut(step.plan)
    cut.begin_step(step.model, is_stock=False, defers_updates=False)
    for tape in tapes:
        _tapes().cuts[tape].append(cut)
    with cuts.in_step(cut), run.progress.waiting("peers"):
        outputs = layer(*args, **kwargs)
    tensors = _floats(outputs)
    for tensor in tensors if len(tensors) > 1 else ():
        setattr(tensor, _ONE_OF_SEVERAL, True)
    return outputs


@contextmanager
def _paused(tapes: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for tape in tapes:
            stack.enter_context(tape.stop_recording())
        yield


def _floats(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]


def _trial(layer: Any, leaves: list[Any], args: Any, kwargs: Any) -> Any:
    """The step that the check runs for a call. It gives the outputs, and the gradients of a random sum of them."""
    inputs, generator = _floats(leaves), np.random.default_rng(0)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(*args, **kwargs)
        terms = [
            tf.cast(one, tf.float32) * generator.standard_normal(one.shape, np.float32) for one in _floats(outputs)
        ]
        total = tf.add_n([0.0, *(tf.reduce_sum(tf.cast(term, tf.float32)) for term in (*terms, *layer.losses))])
    variables, rehearsal = tape.watched_variables(), cuts.rehearsal()
    assert rehearsal
    of_inputs, of_variables = tape.gradient(total, [inputs, variables])
    for variable, gradient in zip(variables, of_variables, strict=True):
        rehearsal.gradients += [(variable, gradient)] * (gradient is not None)
        if isinstance(gradient, tf.IndexedSlices):  # optimizers square them one by one
            squares = tf.IndexedSlices(gradient.values**2, gradient.indices, gradient.dense_shape)
            rehearsal.gradients.append((variable, squares))
    return {f"of {layer.name}": outputs, "gradient": of_inputs}


def gradient(original: Any, self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the gradient of a tape that has recorded cut calls, as a step that sees the whole batch would."""
    recorded = _tapes().cuts.get(self)
    if not recorded:
        return original(self, target, sources, *args, **kwargs)
    if not tf.executing_eagerly():
        loop_steps.go_alone("the loop takes a Jacobian, or takes a gradient in a tf.function of a tape outside it")
    if any(hasattr(source, _ONE_OF_SEVERAL) for source in tf.nest.flatten(sources)):
        loop_steps.go_alone("the loop takes the gradient of one output of a model by another")
    loop_steps.meet_with("a gradient", _floats(target), _DIFFERENT)
    joining = WholeCut(CutPlan(by_calls=True))
    for cut in recorded:
        joining.notes.whole_lookups |= cut.notes.whole_lookups
    joining.notes.cut_tables = {id(backing(weight)) for cut in recorded for weight in cut.model.weights}
    try:
        with cuts.in_step(joining), run.progress.waiting("peers"):
            return original(self, target, sources, *args, **kwargs)
    except CannotCut as error:
        loop_steps.go_alone(str(error))


@contextmanager
def updating(optimizer: Any, gradients: list[Any], variables: list[Any]) -> Iterator[None]:
    """Around an update outside any step and any replica. The gradients are whole by now."""
    is_loop = loop_steps.is_plain()
    if is_loop:
        loop_steps.check_input()
    if not tf.executing_eagerly():
        traced_loops.note_update(optimizer, variables)
    is_loop &= tf.executing_eagerly()
    meets = is_loop and loop_steps.are_shared() and loop_steps.trains_keras(variables)
    if meets:
        loop_steps.meet_with("an update", gradients, _DIFFERENT)
        loop_steps.agree_on_calls()
        agreement.compare_once("optimizer", optimizer)
    yield
    if is_loop:
        loop_steps.after_update(variables, has_met=meets)
