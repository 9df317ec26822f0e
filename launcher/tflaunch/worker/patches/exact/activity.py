"""Scaling an activity regularizer's loss up, where Keras adds its sum over the batch and not its mean."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from tflaunch.worker.core.frames import caller
from tflaunch.worker.step import cut as cuts


def is_a_sum() -> bool:
    return "batch_size" not in inspect.unwrap(keras.layers.Layer.__call__).__code__.co_varnames


def add_loss(original: Any, self: Any, loss: Any) -> None:
    cut = cuts.current()
    if cut and caller().f_globals.get("__name__") == keras.layers.Layer.__module__:
        loss = cut.unweighted(loss)
    original(self, loss)
