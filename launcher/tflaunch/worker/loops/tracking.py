"""Checkpoints for loops that tflaunch does not run itself: behind `tflaunch.track`, and for tf-keras."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.checkpoint import artifacts, saver, snapshot
from tflaunch.worker.checkpoint.callback_state import put_back
from tflaunch.worker.checkpoint.catalog import catalog
from tflaunch.worker.core import collectives
from tflaunch.worker.core.patching import call_site
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import scalars
from tflaunch.worker.identity.call import Subject
from tflaunch.worker.loops import custom_loops


class Loop:
    def __init__(self, subject: Subject) -> None:
        custom_loops.reports_itself = True
        self.objects, self.count = dict[str, Any](), 0
        collectives.meet(f"a tracked loop ({call_site()})")
        claim = catalog().claim(subject)
        self.number, self.call, self.saved, self._trail = claim.number, claim.call, claim.saved, claim.trail
        self._is_first = claim.saves_first_step
        artifacts.begin_fit(self.number, self.saved)

    def restore(self, objects: dict[str, Any]) -> None:
        self.objects = objects
        groups = self._groups()
        saver.saver().begin(self.number, self._capture)
        if saved := self.saved:
            snapshot.assign(saved.content["variables"], groups, saved.arrays)
            for name, value in saved.get("plain").items():
                put_back(objects, name, value)
            snapshot.set_random_state(saved.get("random"))
            self.count, run.reporter.step = saved.content["count"], saved.position.step
            saver.saver().resumed(saved.position.step)
            if run.is_chief:
                run.reporter.send("resumed", step=saved.position.step, finished=saved.position.end)

    def _groups(self) -> dict[str, list[Any]]:
        return snapshot.distinct(
            {name: _variables(name, value) for name, value in self.objects.items() if not _is_plain(value)}
        )

    def _capture(self, packer: snapshot.Packer) -> dict[str, Any]:
        try:
            plain = packer.value({name: value for name, value in self.objects.items() if _is_plain(value)})
        except snapshot.NotPlain:
            run.refuse("a list or dict given to tflaunch.track holds something other than numbers, text and arrays")
        # A loop may well change a large array in place, which the packer does not expect.
        packer.arrays = [np.array(array) if isinstance(array, np.ndarray) else array for array in packer.arrays]
        content = {
            "call": self.call,
            "count": self.count,
            "plain": plain,
            "reports": [name for name, value in self.objects.items() if hasattr(value, "update_state")],
            "variables": packer.variables(self._groups()),
        }
        return {**content, "random": packer.value(snapshot.random_state())}

    def pause(self, logs: Any, *, epoch_end: bool, end: bool = False) -> None:
        """A point that all workers pass, at which the tracked objects describe the loop whole."""
        self._trail.note()
        votes = collectives.meet("a point of a tracked loop", saver.stop_vote())
        is_first, self._is_first = self._is_first, False
        if (is_first or end or any(votes) or saver.saver().is_due(epoch_end=epoch_end)) and saver.is_sound(logs):
            saver.saver().save(self.number, self._capture, end=end, wait=is_first or end)
        if any(votes):
            saver.leave(votes)


def _is_plain(value: Any) -> bool:
    return type(value) in (list, dict) or snapshot.is_generator(value)


def _variables(name: str, value: Any) -> list[Any]:
    if snapshot.is_variable(value):
        return [value]
    if isinstance(value, tf.random.Generator):
        return [value.state]
    if not hasattr(value, "variables"):
        raise TypeError(f"tflaunch.track cannot save {name}, a {type(value).__name__}. Put plain values in a dict")
    return list(
        value.variables() if callable(value.variables) and not isinstance(value.variables, list) else value.variables
    )


_loop: Loop | None = None


def track(objects: dict[str, Any]) -> int:
    global _loop
    models = [value for value in objects.values() if getattr(value, "trainable_variables", None)]
    for name, value in objects.items():
        if hasattr(value, "apply_gradients") and not getattr(value, "built", getattr(value, "_built", True)):
            if len(models) != 1:
                raise ValueError(f"tflaunch.track needs the variables of {name}: call {name}.build(variables) first")
            value.build(models[0].trainable_variables)
    _loop = Loop(Subject("loop", objects, own_data=run.settings.training.input == "own"))
    _loop.restore(objects)
    return _loop.count


def progress(metrics: dict[str, Any]) -> None:
    custom_loops.reports_itself = True
    logs = scalars(metrics)  # here and now: reading a distributed variable takes every worker
    run.reporter.stepped(logs)
    run.reporter.enter("loop")
    if _loop:
        _loop.count += 1
        run.reporter.has_tracked_loop = True
        # A stop that is agreed on here must wait for its checkpoint, however long that takes.
        outer, run.reporter.has_unsaved_steps = run.reporter.has_unsaved_steps, True
        _loop.pause(logs, epoch_end=False)
        run.reporter.has_unsaved_steps = outer
