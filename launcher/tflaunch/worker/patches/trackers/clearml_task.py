"""One ClearML task for the run: the chief makes it and continues it after a restart, and the others get a stand-in."""

from __future__ import annotations

import inspect
import signal
import threading
from typing import Any, Literal

import clearml
from clearml.config import running_remotely
from clearml.utilities.seed import make_deterministic

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import names
from tflaunch.worker.patches.trackers.adapter import Adapter, Outcome, records
from tflaunch.worker.patches.trackers.session import session

_continued: str | None = None
_current: list[StandIn] = []  # at most one


class Tasks(Adapter):
    name = "clearml"

    def __init__(self) -> None:
        session().enlist(self)

    def send(self) -> None:
        if task := clearml.Task.current_task():
            task.flush(wait_for_uploads=True)

    def end(self, outcome: Outcome) -> None:
        """The task stays marked as running. ClearML ends a process whose task it finds stopped."""
        self.send()


tasks = per_run(Tasks)


class StandIn:
    """Takes every report and keeps none."""

    _HAND_BACK = ("connect", "connect_configuration", "connect_label_enumeration")
    _GIVEN = ("mutable", "configuration", "enumeration")
    _READS = ("get_parameter", "get_configuration", "get_model_config", "get_labels_enum", "artifacts", "models")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._HAND_BACK:
            return lambda *args, **kwargs: (
                args[0] if args else next(kwargs[key] for key in self._GIVEN if key in kwargs)
            )
        if name.startswith(self._READS):
            run.refuse(
                f"only the chief has a ClearML task, so `{name}` has no answer on the other workers, or under `verify`. "
                "Use the values that the script gave to `connect`"
            )
        return StandIn()

    def __call__(self, *args: Any, **kwargs: Any) -> StandIn:
        return self

    def __str__(self) -> str:
        return "no-task"


def role() -> Literal["reports", "pretends"] | None:
    """None under ClearML's own agent, which has made the one task. All workers must read their parameters from that."""
    return None if running_remotely() else "reports" if records() else "pretends"


def stand_in(*args: Any, **kwargs: Any) -> StandIn:
    if not _current:
        # `Task.init` seeds Python, NumPy and TensorFlow, and the workers must go on drawing alike.
        if (seed := clearml.Task._random_seed) is not None:
            make_deterministic(seed)
        _current.append(StandIn())
        vars(_current[0])["close"] = _current.clear
    return _current[0]


def current_stand_in() -> StandIn | None:
    return _current[0] if _current else None


def init(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _continued
    if clearml.Task.current_task() or not run.reporter.is_worker:
        return original(*args, **kwargs)
    name = session().names.take("clearml")  # a script may close its task and begin another
    given = {**inspect.signature(original).bind(*args, **kwargs).arguments, "deferred_init": False}
    known = names.recall(name)
    if known and not clearml.Task.is_offline():
        # An offset of 0, since a resumed script counts its epochs from where it first began.
        given.update(reuse_last_task_id=known, continue_last_task=0)
    elif known or not (given.get("continue_last_task") or isinstance(given.get("reuse_last_task_id"), str)):
        given.update(reuse_last_task_id=False, continue_last_task=False)  # or it may overwrite another run's task
    ours, _continued = signal.getsignal(signal.SIGTERM), known
    try:
        task = original(**given)
    finally:
        _continued = None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, ours)  # ClearML's handler would leave without a checkpoint
    if isinstance(task.id, str):  # without credentials, ClearML can be told to give a stand-in of its own
        names.note(name, task.id)
        tasks()
    return task


def offline_id(original: Any, self: Any, *args: Any, **kwargs: Any) -> str:
    """Under its old id, an offline task appends to its old folder."""
    made = original(self, *args, **kwargs)
    return _continued if _continued and self.is_offline() else str(made)
