"""Running a training step eagerly, for its gradients, without leaving a trace in variables or random state."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

from tflaunch.worker import snapshot
from tflaunch.worker.exact import cut as cuts
from tflaunch.worker.exact.cut import Cut, Rehearsal
from tflaunch.worker.exact.feed import Batch
from tflaunch.worker.exact.step import BALLOT, Step
from tflaunch.worker.runtime import run

_WRITES = [
    (cls, name)
    for cls in (BaseResourceVariable, ResourceVariable)
    for name in vars(cls)
    if name.startswith(("assign", "scatter_", "batch_scatter"))
]


@dataclass
class Observation:
    """Each table maps a key to a name for the user and a value."""

    gradients: dict[Any, tuple[str, Any]]
    added_losses: dict[Any, tuple[str, Any]]
    changes: dict[Any, tuple[str, Any]]  # to variables, by the step itself
    logs: dict[Any, tuple[str, Any]]
    draws: list[list[int]]


@contextmanager
def undone() -> Iterator[dict[int, tuple[Any, Any]]]:
    """Put back every variable that this thread writes meanwhile."""
    before: dict[int, tuple[Any, Any]] = {}
    thread = threading.get_ident()

    def noting(original: Any, variable_of: Any) -> Any:
        def write(self: Any, *args: Any, **kwargs: Any) -> Any:
            variable = variable_of(self)
            if threading.get_ident() == thread and id(variable) not in before and tf.executing_eagerly():
                before[id(variable)] = variable, variable.read_value()
            return original(self, *args, **kwargs)

        return write

    targets = [(cls, name, lambda v: v) for cls, name in _WRITES]
    targets.append((tf.random.Generator, "skip", lambda generator: snapshot.backing(generator.state)))
    try:
        with ExitStack() as stack:
            for owner, name, variable_of in targets:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, noting(getattr(owner, name), variable_of))
            yield before
    finally:
        for variable, value in before.values():
            variable.assign(value)


def rehearse(step: Step, batch: Batch, cut: Cut | None, record: Rehearsal, *, rewind: bool) -> Observation:
    """`rewind` puts the global generators back. It must be off while other threads of the input draw from them."""
    state, eager = snapshot.random_state(), tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with undone() as before, cuts.rehearsing(record), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real step will give them
            logs, _ = step.body(batch.structure, batch.leaves, cut, tf.zeros([run.world, BALLOT]))
            return _observe(step.model, cut, record, logs, before)
    finally:
        tf.config.run_functions_eagerly(eager)
        step.model._clear_losses()
        if not record.built:  # building draws seeds, as it would in one process
            snapshot.set_random_state(state if rewind else {"tensorflow": state["tensorflow"]})


def _numbers(value: Any) -> Any:
    return np.asarray(tf.cast(tf.convert_to_tensor(value), tf.float64 if value.dtype == tf.float64 else tf.float32))


def _observe(
    model: Any, cut: Cut | None, record: Rehearsal, logs: Any, before: dict[int, tuple[Any, Any]]
) -> Observation:
    gradients = {number: (snapshot.name_of(v), _numbers(g)) for number, (v, g) in enumerate(record.gradients)}
    added = {}
    for layer in model._flatten_layers():
        for number, loss in enumerate(layer._losses):
            total = tf.reduce_sum(tf.cast(loss, tf.float32))
            added[id(layer), number] = layer.name, _numbers(cut.average(total) if cut else total)
    names = {id(snapshot.backing(variable)): snapshot.name_of(variable) for variable in model.variables}
    changes = {
        key: (names.get(key, variable.name), _numbers(variable.read_value()))
        for key, (variable, _) in before.items()
        if variable.dtype != tf.string and variable.synchronization != tf.VariableSynchronization.ON_READ
    }
    items = logs.items() if isinstance(logs, dict) else ()
    numeric = {
        key: (key, _numbers(value)) for key, value in items if isinstance(value, tf.Tensor) and value.dtype != tf.string
    }
    return Observation(gradients, added, changes, numeric, record.draws)
