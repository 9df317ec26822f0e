"""Checkpoints for loops that tflaunch does not run itself: behind `tflaunch.track`, and for tf-keras."""

from collections import deque
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.checkpoint import conversion
from tflaunch.worker.checkpoint.artifacts import artifacts
from tflaunch.worker.checkpoint.blueprints import Blueprints
from tflaunch.worker.checkpoint.catalog import catalog
from tflaunch.worker.checkpoint.content import LoopContent
from tflaunch.worker.checkpoint.restoring import assign, put_back
from tflaunch.worker.checkpoint.saver import saver
from tflaunch.worker.core import collectives
from tflaunch.worker.core.frames import call_site
from tflaunch.worker.core.generators import is_generator, random_state, set_random_state
from tflaunch.worker.core.packing import NotPlain, Packer
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.values import scalars
from tflaunch.worker.core.variables import distinct, is_variable
from tflaunch.worker.identity.call import Subject
from tflaunch.worker.loops import custom_loops, loop_steps
from tflaunch.worker.loops.ways import numbered_calls


class Loop:
    """A loop whose whole state is in some objects that the script names."""

    def __init__(self, subject: Subject) -> None:
        custom_loops.leave_counting_to_script()
        self._objects, self.count, self._blueprints = dict[str, Any](), 0, Blueprints()
        collectives.meet(f"a tracked loop ({call_site()})")
        self._claim = catalog().claim(subject, LoopContent)
        self.number, self.saved, self._is_first = self._claim.number, self._claim.saved, self._claim.saves_first_step
        numbered_calls().append(self.number)
        artifacts().begin_fit(self.number, self.saved)

    def restore(self, objects: dict[str, Any]) -> None:
        """Follow these objects, and give them the checkpoint's values if there is one."""
        self._objects = objects
        groups = self._groups()
        saver().begin(self.number, lambda packer: self._capture(packer).census(packer.arrays))
        if saved := self.saved:
            assign(saved.content.variables, groups, saved.arrays)
            conversion.end_if_wanted(saved, objects, groups)
            for name, value in saved.unpack(saved.content.plain).items():
                put_back(objects, name, value)
            set_random_state(saved.unpack(saved.content.random))
            saved.arrays.close()
            self.count = saved.content.count
            saver().resumed(saved.position.step, finished=saved.position.end)

    def pause(self, count: int, logs: Any, *, epoch_end: bool) -> None:
        """Checkpoint or stop, if that is due. All workers pass here, where the objects describe the loop whole."""
        self.count, votes = count, self._meet()
        is_first, self._is_first = self._is_first, False
        saver().pause(self.number, self._capture, logs, votes, epoch_end=epoch_end, at_once=is_first)

    def end(self, logs: Any) -> None:
        votes = self._meet()
        saver().save(self.number, self._capture, logs, end=True, wait=True)
        if any(votes):
            saver().leave(votes)

    def _meet(self) -> list[int]:
        self._claim.trail.note()
        return collectives.meet("a point of a tracked loop", run.reporter.vote)

    def _groups(self) -> dict[str, list[Any]]:
        return distinct({name: _variables(name, one) for name, one in self._objects.items() if not _is_plain(one)})

    def _capture(self, packer: Packer) -> LoopContent:
        try:
            plain = packer.value({name: value for name, value in self._objects.items() if _is_plain(value)})
        except NotPlain:
            run.refuse("a list or dict given to tflaunch.track holds something other than numbers, text and arrays")
        # A loop may well change a large array in place, which the packer does not expect.
        packer.arrays = [np.array(array) if isinstance(array, np.ndarray) else array for array in packer.arrays]
        variables = packer.variables(groups := self._groups())
        return LoopContent(
            call=self._claim.call,
            count=self.count,
            plain=plain,
            reports=[name for name, value in self._objects.items() if hasattr(value, "update_state")],
            variables=variables,
            models=self._blueprints.pack(self._objects, groups, variables, packer),
            random=packer.value(random_state()),
            sharing=loop_steps.state(),
        )


def _is_plain(value: Any) -> bool:
    return type(value) in (list, dict) or is_generator(value)


def _variables(name: str, value: Any) -> list[Any]:
    if is_variable(value):
        return [value]
    if isinstance(value, tf.random.Generator):
        return [value.state]
    if not hasattr(value, "variables"):
        raise TypeError(f"tflaunch.track cannot save {name}, a {type(value).__name__}. Put plain values in a dict")
    found = value.variables
    return list(found() if callable(found) and not isinstance(found, list) else found)


_latest = per_run(lambda: deque[Loop](maxlen=1))


def track(objects: dict[str, Any]) -> int:
    models = [value for value in objects.values() if getattr(value, "trainable_variables", None)]
    for name, value in objects.items():
        if hasattr(value, "apply_gradients") and not getattr(value, "built", getattr(value, "_built", True)):
            if len(models) != 1:
                raise ValueError(f"tflaunch.track needs the variables of {name}: call {name}.build(variables) first")
            value.build(models[0].trainable_variables)
    _latest().append(loop := Loop(Subject("loop", objects, own_data=run.settings.training.input == "own")))
    loop.restore(objects)
    loop_steps.begin_tracking(loop.saved.content.sharing if loop.saved else {})
    return loop.count


def progress(metrics: dict[str, Any]) -> None:
    custom_loops.leave_counting_to_script()
    logs = scalars(metrics)  # here and now: reading a distributed variable takes every worker
    run.progress.stepped(logs)
    run.progress.enter("loop")
    for loop in _latest():
        run.progress.delay_stops()
        run.progress.hold_stops(loop)  # one that is agreed on here must wait for its checkpoint
        loop.pause(loop.count + 1, logs, epoch_end=False)
        run.progress.release_stops(loop)
