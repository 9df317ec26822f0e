"""Under a strategy's scope, Keras makes variables whose reads and writes are collectives, and takes code paths that
crash or hang. So a variable gets the chief's first value from the strategy, and is an ordinary one from then on.

Metrics stay distributed for custom loops, which rely on that, until Keras's own loops or savers take them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend

from tflaunch.worker.checkpoint import snapshot
from tflaunch.worker.core import strategy
from tflaunch.worker.core.patching import wrap
from tflaunch.worker.step import cut


def install() -> None:
    wrap(backend.Variable, "_initialize", _initialize)
    wrap(keras.layers.Layer, "_maybe_build", _build)
    wrap(keras.optimizers.Optimizer.__mro__[1], "__init__", _outside_scope)
    wrap(keras.optimizers.Optimizer, "add_variable_from_reference", _outside_scope)
    wrap(keras.optimizers.Optimizer, "add_variable", _add_slot)
    # Not on Model: `load_model` leaves a model uncompiled if it takes its `compile` for a custom one.
    wrap(next(cls for cls in keras.Model.__mro__ if "compile" in vars(cls)), "compile", _outside_scope)


def localize(variables: Iterable[Any]) -> None:
    for variable in variables:
        if isinstance(getattr(variable, "_value", None), tf.distribute.DistributedValues):
            # The component holds its container weakly, and optimizers still ask for it.
            variable._tflaunch_container, variable._value = variable._value, snapshot.backing(variable)


def _initialize(original: Any, self: Any, value: Any) -> None:
    with cut.cutting(None), cut.rehearsing(None):  # an initializer's draws are not per row
        original(self, value)
    if self.synchronization != "on_read":
        localize([self])
        if rehearsal := cut.rehearsal():
            rehearsal.built = True


def _build(original: Any, self: Any, *args: Any) -> Any:
    if self.built:
        return original(self, *args)
    if rehearsal := cut.rehearsal():
        rehearsal.built = True
    with cut.cutting(None), cut.rehearsing(None):
        return original(self, *args)


def _add_slot(original: Any, *args: Any, **kwargs: Any) -> Any:
    with cut.rehearsing(None):  # a rehearsal drops it again, so it has built nothing
        return original(*args, **kwargs)


def _outside_scope(original: Any, *args: Any, **kwargs: Any) -> Any:
    with strategy.suspended():
        return original(*args, **kwargs)
