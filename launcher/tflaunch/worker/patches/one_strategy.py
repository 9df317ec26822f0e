"""Giving the script the run's one strategy, whichever it asks for, and keeping Keras from seeing it."""

import os
from typing import Any

from tflaunch.worker.core import strategy
from tflaunch.worker.core.runtime import run


def build_first(original: Any, self: Any) -> None:
    if not self._initialized and run.reporter.is_worker:
        strategy.build()
    original(self)


def assign_devices(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Give the worker its own GPU again, unless the script has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and "CUDA_VISIBLE_DEVICES" in run.launch_env:
        os.environ["CUDA_VISIBLE_DEVICES"] = run.launch_env["CUDA_VISIBLE_DEVICES"]
    original(self, *args, **kwargs)


def new(cls: type, *args: Any, **kwargs: Any) -> Any:
    return object.__new__(cls) if strategy.is_building() else strategy.connected()


def init(original: Any, *args: Any, **kwargs: Any) -> None:
    if strategy.is_building():
        original(*args, **kwargs)


def replicas(self: Any) -> int:
    return 1 if strategy.as_one_process() else self.extended._num_replicas_in_sync


def get_strategy(original: Any) -> Any:
    return strategy.connected() if not strategy.is_ours(original()) and strategy.asked_by_script() else original()


def has_strategy(original: Any) -> bool:
    return original() or strategy.asked_by_script()


def of_model(self: Any) -> Any:
    return strategy.connected() if strategy.asked_by_script() else strategy.NONE
