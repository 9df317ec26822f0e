"""Loops around `strategy.run`, which keep their own mathematics, and the counting of steps in any loop of the script."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tflaunch.worker.core import collectives, strategy
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import aside, handles, names
from tflaunch.worker.files.board import board, inside


@dataclass
class _Seen:
    runs: int = 0  # calls of strategy.run
    steps: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # the tf.functions that make one
    counts_itself: bool = False


_seen = per_run(_Seen)


def leave_counting_to_script() -> None:
    """From now on a loop tells of its own steps, as through `tflaunch.progress`."""
    _seen().counts_itself = True


def counts_itself() -> bool:
    return _seen().counts_itself


def runs() -> int:
    return _seen().runs


def in_use() -> bool:
    return runs() > 0


def note_unsaved(what: str) -> None:
    if not counts_itself():
        run.notice(
            f"a loop over {what} gets no automatic checkpoints, so a failure restarts it from its beginning. "
            "tflaunch.track and tflaunch.progress add them"
        )


def count_step() -> None:
    run.progress.enter("loop")
    if not counts_itself():
        run.progress.stepped()


def run_replicas(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    _seen().runs += 1
    note_unsaved("strategy.run")
    if not tf.executing_eagerly():
        return original(self, *args, **kwargs)
    with run.progress.waiting("function"):
        result = original(self, *args, **kwargs)
    count_step()
    return result


def call_function(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if threading.current_thread() is not threading.main_thread() or not tf.executing_eagerly():
        return original(self, *args, **kwargs)
    seen = _seen()
    runs = seen.runs
    with run.progress.waiting("function"):
        result = original(self, *args, **kwargs)
    if seen.runs != runs:
        seen.steps.add(self)
    if self in seen.steps:
        count_step()
    return result


def in_replica() -> bool:
    replica = tf.distribute.get_replica_context()
    return replica is not None and replica.strategy is not strategy.NONE


def join(gradients: list[Any]) -> list[Any]:
    """Join gradients under `strategy.run`. The script has scaled its loss, so the workers' gradients add up."""
    replica = tf.distribute.get_replica_context()
    if run.world == 1:
        return gradients
    sums = iter(replica.all_reduce("SUM", [gradient for gradient in gradients if gradient is not None]))
    return [gradient if gradient is None else next(sums) for gradient in gradients]


def save_together(write: Callable[[str], object], filepath: Any) -> None:
    """Run a save on every worker, as one must that reads distributed variables, and keep one copy."""
    path = names.local_path(filepath)
    if not path or run.world == 1:
        handles.beside(filepath, write)
    elif path.endswith((".h5", ".hdf5", ".keras")):
        handles.beside(path, lambda target: aside.write_aside(target, write))
    elif collectives.meet("a save", path)[0] != path or run.is_chief or 0 in board().peers:
        handles.beside(path, write)
        collectives.meet("the end of a save")
    else:  # a host that is not known to share a disk with the chief's, and may yet
        with tempfile.TemporaryDirectory(dir=run.scratch) as discarded, inside.set(True):
            write(os.path.join(discarded, os.path.basename(path)))
        collectives.meet("the end of a save")


def distribute_dataset(original: Any, self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    distributed = original(self, dataset, *args, **kwargs)
    distributed._tflaunch_origin = (dataset, False)
    return distributed


def distribute_from_function(original: Any, self: Any, dataset_fn: Any, *args: Any, **kwargs: Any) -> Any:
    made = []

    def make(context: Any) -> Any:
        made.append(dataset_fn(context))
        return made[-1]

    distributed = original(self, make, *args, **kwargs)
    distributed._tflaunch_origin = (made[-1], True)
    return distributed
