"""Sharing out a GradientTape loop whose step is a tf.function.

The script's own trace shows what the function does. If it has a tape, it is traced again with its calls cut, and that
trace runs in its place: at once if it updates weights, and otherwise when every worker has been seen to call it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import record

from tflaunch.worker.checks import guard
from tflaunch.worker.core.frames import call_site, defined_at, is_from_keras
from tflaunch.worker.core.generators import PythonDraws
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.upstream import overwrite
from tflaunch.worker.core.variables import distinct, in_order_made
from tflaunch.worker.identity import agreement
from tflaunch.worker.identity.description import digest
from tflaunch.worker.loops import custom_loops, loop_steps
from tflaunch.worker.loops.loop_steps import LoopStep
from tflaunch.worker.step import batches, draw_counts
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.step import Ballot, Step

# The check runs a step several times, and could not take back what these do.
_WITH_EFFECTS = ("Iterator", "Dataset", "PyFunc", "Queue", "LookupTableInsert", "WriteFile")


class _Call(NamedTuple):
    function: Any
    make: Callable[..., Any]
    args: Any
    kwargs: Any


@dataclass
class _Trace:
    """What was seen while a function was traced."""

    layers: dict[int, Any] = field(default_factory=dict)
    optimizers: list[Any] = field(default_factory=list)  # those that update variables of Keras
    has_tape: bool = False
    updates: bool = False
    builds: bool = False


_calling, _tracing, _running = Local[_Call | None](None), Local[_Trace | None](None), Local[Step | None](None)


def note_tape() -> None:
    if trace := _tracing.get():
        trace.has_tape = True


def note_call(layer: Any, whole: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if trace := _tracing.get():
        trace.layers[id(layer)] = layer
        trace.builds |= not layer.built
    return whole(*args, **kwargs)


def note_update(optimizer: Any, variables: list[Any]) -> None:
    if trace := _tracing.get():
        trace.updates = True
        trace.optimizers += [optimizer] * loop_steps.trains_keras(variables)


def call_function(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly() or not loop_steps.is_plain() or is_from_keras(self.python_function):
        return original(self, *args, **kwargs)
    with _calling.set(_Call(self, partial(original, self), args, kwargs)):
        return original(self, *args, **kwargs)


def trace_function(original: Any, function_type: Any, type_context: Any, graph: Any, options: Any) -> Any:
    make, call = partial(original, function_type, type_context, graph, options), _calling.get()
    if not tf.executing_eagerly():
        return make()
    if (step := _running.get()) and cuts.innermost() and not cuts.rehearsal():
        with step.draws.tracing("", graph):
            return make()
    if not call or not loop_steps.is_plain() or options.name != call.function._name:
        return make()
    runs, draws = custom_loops.runs(), PythonDraws()
    with _tracing.set(trace := _Trace()):
        concrete = make()
    if (trace.has_tape or trace.updates) and custom_loops.runs() == runs:
        draws_in_python = bool(draws.since() - {"random"} if trace.builds else draws.since())  # Keras's seeds
        function = _Function(call.function, concrete, trace, draws_in_python)
        overwrite(concrete, _call_flat=partial(function.call, concrete._call_flat))
    return concrete


class _Function:
    """One trace of the script's function."""

    def __init__(self, function: Any, concrete: Any, trace: _Trace, draws_in_python: bool) -> None:
        ops, inputs = draw_counts.op_types(concrete.graph), tf.nest.flatten(concrete.structured_input_signature)
        given = [repr(one) for one in inputs if isinstance(one, tf.TensorSpec | bool | int | float | str)]
        names = [layer.name for layer in trace.layers.values()]
        name = digest([defined_at(function.python_function), given, names])
        self._loop_step, self._variables = LoopStep(name, trace.layers.values()), in_order_made(concrete.variables)
        self._optimizers, self._updates, self._has_met = trace.optimizers, trace.updates, False
        causes = {
            "calls no Keras layer": not trace.layers,
            "is compiled by XLA": function._jit_compile,
            "reads its own input or runs Python code": any(word in op for op in ops for word in _WITH_EFFECTS),
            "draws random numbers in Python": draws_in_python,
            # Its first call cannot be cut, and a second trace would draw the same values again.
            "draws from tf.random": not trace.optimizers and draw_counts.has_uncounted_draws(concrete.graph),
        }
        self._uncut = next((f"the tf.function {function._name} {one}" for one, holds in causes.items() if holds), "")

    def call(self, whole: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In place of the call of the trace itself."""
        call = _calling.get()
        if not call or not tf.executing_eagerly() or not loop_steps.is_plain():
            return whole(*args, **kwargs)
        is_shared = loop_steps.are_shared() and self._is_shared()
        with _calling.set(None):
            result = self._run(call) if is_shared else whole(*args, **kwargs)
        if self._updates:
            loop_steps.after_update(self._variables, has_met=is_shared)
        return result

    def _is_shared(self) -> bool:
        if record.could_possibly_record():  # a tape outside would follow the exchanges, and join nothing
            return False
        if not self._optimizers:
            place = digest([self._loop_step.name, call_site()])
            if not self._uncut and not loop_steps.is_agreed(place):
                loop_steps.offer(place)
            return not self._uncut and loop_steps.is_agreed(place)
        if not self._has_met:
            self._has_met = True
            self._uncut = next(filter(None, loop_steps.meet(self._loop_step.name, self._uncut)), "")
            guard.align(distinct({"": self._variables})[""])
            for optimizer in self._optimizers:
                agreement.compare_once("optimizer", optimizer)
            if self._uncut:
                loop_steps.tell_uncut(self._uncut)
        return not self._uncut

    def _run(self, call: _Call) -> Any:
        loop_step = self._loop_step
        batch, rebuild = loop_steps.split((call.args, call.kwargs))

        def function(leaves: list[Any]) -> Any:
            args, kwargs = rebuild(leaves)
            return call.make(*args, **kwargs)

        batch = self._meet(batch)
        loop_step.take_up()
        try:
            loop_step.settle(function, batch)
            with _running.set(loop_step.step):
                return self._step(batch)
        finally:
            loop_step.release()

    def _meet(self, batch: Batch) -> Batch:
        shapes = [leaf.shape.as_list() for leaf in batch.leaves]
        occasion = digest([self._loop_step.name, shapes])
        if not guard.are_close(loop_steps.meet(occasion, guard.sketch_all(batch.leaves))):
            run.notice(
                "the workers give the loop's step different data, so all take the chief's. That is right for random "
                "augmentation. If each worker is meant to have its own data, use fit with --input own"
            )
            batch = batches.from_chief(batch, 0, batch.rows)
        if self._optimizers:
            loop_steps.agree_on_calls()
        return batch

    def _step(self, batch: Batch) -> Any:
        step, ways = self._loop_step.step, self._loop_step.ways
        was_uncut = step.plan.uncut
        try:
            with _uncut_until_checked(step):
                return step.run(batch, Ballot(0, 0, 0))[0]
        except Exception as error:
            if step.plan.uncut == was_uncut:
                ways.go_down_if_due_to_cut(error, batch)
                raise
        ways.announce()  # the trace has given up, so nothing has run
        return self._step(batch)


@contextmanager
def _uncut_until_checked(step: Step) -> Iterator[None]:
    plan = step.plan
    if not plan.checks and not plan.uncut and run.settings.training.gradient_check:
        step.plan = replace(plan, uncut=True)
    try:
        yield
    finally:
        step.plan = plan
