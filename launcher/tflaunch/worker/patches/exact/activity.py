"""Before 3.14, Keras adds an activity regularizer's sum over the batch, and not its mean."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from tflaunch.worker.core.patching import caller, wrap
from tflaunch.worker.step import cut as cuts


def install() -> None:
    if "batch_size" not in inspect.unwrap(keras.layers.Layer.__call__).__code__.co_varnames:
        wrap(keras.layers.Layer, "add_loss", _add_loss)


def _add_loss(original: Any, self: Any, loss: Any) -> None:
    cut = cuts.current()
    if cut and caller().f_globals.get("__name__") == keras.layers.Layer.__module__:
        loss = cut.unweighted(loss)
    original(self, loss)
