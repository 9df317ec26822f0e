"""Tracing Keras's own training step once instead of twice, which is a quarter of a recovery.

TensorFlow repeats a trace in which variables were made. So the optimizer is built first, and the metrics make their
variables outside the trace. It must be built first: an unbuilt one would leave its initial loss scale in the trace.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import keras
from keras.src import backend

from tflaunch.worker.checkpoint import snapshot
from tflaunch.worker.core import strategy
from tflaunch.worker.step import cut as cuts


def trace(model: Any, make: Callable[[], Any]) -> Any:
    optimizer = model.optimizer
    is_whole = all(layer.built for layer in model._flatten_layers()) and bool(model.trainable_weights)
    if not is_whole or not type(optimizer).__module__.startswith("keras.") or optimizer.built:
        return make()
    with cuts.in_step(None), backend.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(model.trainable_weights)
    optimizer.built = True
    add_variable, before = keras.metrics.Metric.add_variable, pickle.dumps(snapshot.random_state())

    def add_outside(*args: Any, **kwargs: Any) -> Any:
        with strategy.outside_trace():
            return add_variable(*args, **kwargs)

    keras.metrics.Metric.add_variable = add_outside
    try:
        function = make()
    finally:
        keras.metrics.Metric.add_variable = add_variable
    # One process keeps its second trace, with the seeds and values that this one drew.
    return function if pickle.dumps(snapshot.random_state()) == before else make()
