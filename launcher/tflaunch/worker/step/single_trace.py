"""Tracing Keras's own training step once instead of twice, which is a quarter of a recovery.

TensorFlow repeats a trace in which variables were made. So the optimizer is built first, and the metrics make their
variables outside the trace. It must be built first: an unbuilt one would leave its initial loss scale in the trace.
"""

import pickle
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from keras.src import backend

from tflaunch.worker.core import strategy
from tflaunch.worker.core.frames import is_from_keras
from tflaunch.worker.core.generators import random_state
from tflaunch.worker.core.local import Local
from tflaunch.worker.step import cut as cuts

_is_tracing = Local(False)


def trace(model: Any, make: Callable[[], Any]) -> Any:
    optimizer = model.optimizer
    is_whole = all(layer.built for layer in model._flatten_layers()) and bool(model.trainable_weights)
    if not is_whole or not is_from_keras(optimizer) or optimizer.built:
        return make()
    with cuts.in_step(None), backend.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(model.trainable_weights)
    optimizer.built = True
    before = pickle.dumps(random_state())
    with _is_tracing.set(True):
        function = make()
    # One process keeps its second trace, with the seeds and values that this one drew.
    return function if pickle.dumps(random_state()) == before else make()


def add_metric_variable(original: Any, *args: Any, **kwargs: Any) -> Any:
    with strategy.outside_trace() if _is_tracing.get() else nullcontext():
        return original(*args, **kwargs)
