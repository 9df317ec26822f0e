"""Loops that the script writes itself. They keep their own mathematics, and get supervision."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from tflaunch.worker.core import collectives, side_effects, strategy
from tflaunch.worker.core.patching import wrap
from tflaunch.worker.core.runtime import run

_steps: weakref.WeakSet[Any] = weakref.WeakSet()  # the tf.functions that call strategy.run
_runs = 0
reports_itself = False  # set by `tracking`, whose loops count their own steps


def install() -> None:
    wrap(strategy.Strategy, "run", _run)
    wrap(Function, "__call__", _call)
    wrap(strategy.Strategy, "experimental_distribute_dataset", _distribute_dataset)
    wrap(strategy.Strategy, "distribute_datasets_from_function", _distribute_from_function)


def in_use() -> bool:
    return _runs > 0


def note_unsaved(what: str) -> None:
    if not reports_itself:
        run.notice(
            f"a loop over {what} gets no automatic checkpoints, so a failure restarts it from its beginning. "
            "tflaunch.track and tflaunch.progress add them"
        )


def after_on_batch() -> None:
    run.reporter.enter("loop")
    if reports_itself:
        run.reporter.step -= 1


def _after_step() -> None:
    run.reporter.enter("loop")
    if not reports_itself:
        run.reporter.stepped()


def _run(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    global _runs
    _runs += 1
    note_unsaved("strategy.run")
    if not tf.executing_eagerly():
        return original(self, *args, **kwargs)
    with run.reporter.waiting("function"):
        result = original(self, *args, **kwargs)
    _after_step()
    return result


def _call(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if threading.current_thread() is not threading.main_thread() or not tf.executing_eagerly():
        return original(self, *args, **kwargs)
    runs = _runs
    with run.reporter.waiting("function"):
        result = original(self, *args, **kwargs)
    if _runs != runs:
        _steps.add(self)
    if self in _steps:
        _after_step()
    return result


def join(gradients: list[Any]) -> list[Any]:
    """For an optimizer's update outside `fit`. The script has scaled its loss, so the workers' gradients add up."""
    replica = tf.distribute.get_replica_context()
    if run.world == 1:
        if not in_use():
            note_unsaved("a GradientTape")
        return gradients
    if replica is None or replica.strategy is strategy.NONE:
        run.refuse(
            "the script updates weights in a GradientTape loop of its own, outside strategy.run, so every worker would "
            "repeat the same work. Move the step into a Model's train_step and call fit, or call it through "
            "tf.distribute.get_strategy().run on a distributed dataset, or use --workers 1"
        )
    sums = iter(replica.all_reduce("SUM", [gradient for gradient in gradients if gradient is not None]))
    return [gradient if gradient is None else next(sums) for gradient in gradients]


def save_together(write: Callable[[str], object], filepath: Any) -> None:
    """For a save that reads distributed variables, so that every worker has to run it."""
    path = side_effects.local_path(filepath)
    if not path or run.world == 1:
        write(filepath)
    elif path.endswith((".h5", ".hdf5", ".keras")):
        side_effects.write_aside(path, write)
    elif collectives.meet("a save", path)[0] != path or run.is_chief:
        write(path)
        collectives.meet("the end of a save")
    else:
        with tempfile.TemporaryDirectory(dir=run.scratch) as discarded:
            write(os.path.join(discarded, os.path.basename(path)))
        collectives.meet("the end of a save")


def _distribute_dataset(original: Any, self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    distributed = original(self, dataset, *args, **kwargs)
    distributed._tflaunch_origin = (dataset, False)
    return distributed


def _distribute_from_function(original: Any, self: Any, dataset_fn: Any, *args: Any, **kwargs: Any) -> Any:
    made = []

    def make(context: Any) -> Any:
        made.append(dataset_fn(context))
        return made[-1]

    distributed = original(self, make, *args, **kwargs)
    distributed._tflaunch_origin = (made[-1], True)
    return distributed
