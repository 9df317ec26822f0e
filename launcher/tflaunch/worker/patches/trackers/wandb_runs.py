"""The chief's W&B runs. A later attempt goes on under the same id, in the same folder.

The functions at the end replace steps of `wandb.init`, which by then has merged its arguments with the environment.
"""

import atexit
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import names, siblings
from tflaunch.worker.patches.trackers.adapter import Adapter, Outcome
from tflaunch.worker.patches.trackers.session import session
from tflaunch.worker.patches.trackers.wandb_recording import Recording, set_aside

EXIT_CODES = {"failed": 1, "stopped": 255}  # as W&B gives them to an error and to Ctrl-C
FLUSH_INTERVAL = 0.05  # of the run's file, in place of 15 s
FOLDER = re.compile(r"(?:offline-)?run-([0-9]{8}_[0-9]{6})-.*")
FINISHED = "finished"


@dataclass
class Plan:
    """What is settled about a run before W&B begins it."""

    name: str
    resumes_by_itself: bool


class Runs(Adapter):
    name = "wandb"

    def __init__(self) -> None:
        self.plans: dict[str, Plan] = {}  # by id
        self.open: dict[str, Recording] = {}
        self._marks: dict[str, str] = {}  # of a checkpoint, for runs that have yet to begin
        session().enlist(self)
        session().note_launch()
        atexit.register(self._tidy)  # W&B's own hook comes first, and ends the runs that the script has left open

    def _tidy(self) -> None:
        for recording in self.open.values() if run.reporter.is_worker else ():
            recording.closed()
        self.open.clear()

    def send(self) -> None:
        for recording in list(self.open.values()):
            recording.wait_until_written()

    def end(self, outcome: Outcome) -> None:
        for recording in list(self.open.values()):
            recording.run.finish(exit_code=EXIT_CODES[outcome])

    def mark(self) -> dict[str, str]:
        return {**self._marks, **{one.name: one.history.mark() for one in list(self.open.values())}}

    def resume(self, mark: dict[str, str] | None) -> None:
        self._marks = dict(mark or {})
        for recording in self.open.values():
            self.catch_up(recording)

    def catch_up(self, recording: Recording) -> None:
        recording.history.resume(self._marks.pop(recording.name, ""))


runs = per_run(Runs)


def _begins_none(steps: Any, settings: Any) -> bool:
    """Whether this call of `wandb.init` is disabled, or gives the active run again."""
    gives_active = steps._wl.most_recent_active_run and settings.reinit not in (True, "finish_previous", "create_new")
    return bool(settings._noop or gives_active)


def choose_id(original: Any, self: Any, settings: Any) -> None:
    if _begins_none(self, settings):
        original(self, settings)
        return
    label = settings.run_name or settings.run_id
    name = session().names.take("wandb", label, lambda name: names.recall(f"{name}/state") != FINISHED)
    plan = Plan(name, resumes_by_itself=bool(settings.resume or settings.resume_from or settings.fork_from))
    if known := names.recall(name):
        settings.run_id, settings.fork_from, settings.resume_from = known, None, None
        if not settings._offline or settings.resume == "never":
            settings.resume = "allow"
    original(self, settings)
    settings.x_transaction_log_flush_interval = FLUSH_INTERVAL
    runs().plans[settings.run_id] = plan
    names.note(name, settings.run_id)


def choose_folder(original: Any, self: Any, settings: Any) -> None:
    if not (plan := runs().plans.get(settings.run_id)) or _begins_none(self, settings):
        original(self, settings)
        return
    if not _go_back_to(names.recall(f"{plan.name}/folder"), settings):
        original(self, settings)
        if names.recall(f"{plan.name}/folder"):  # `wandb sync` then adds the new folder to the run
            settings.resume = settings.resume or "allow"
    names.note(f"{plan.name}/folder", Path(settings.sync_dir).name)


def _go_back_to(folder: str | None, settings: Any) -> bool:
    """False if there is no such folder on this host, or if it has been synced."""
    if not (folder and (parts := FOLDER.fullmatch(folder))):
        return False
    before = settings.x_start_time, settings.x_sync_dir_suffix
    settings.x_start_time = time.mktime(time.strptime(parts[1], "%Y%m%d_%H%M%S"))
    settings.x_sync_dir_suffix = folder.removeprefix(Path(settings.sync_dir).name).removeprefix("-")
    file = Path(settings.sync_file)
    if file.parent.name != folder or not file.parent.is_dir() or Path(f"{file}.synced").exists():
        settings.x_start_time, settings.x_sync_dir_suffix = before
        return False
    set_aside(file)
    return True


def begin(original: Any, self: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
    theirs = original(self, settings, *args, **kwargs)
    if theirs.id not in runs().open and (plan := runs().plans.get(theirs.id)):
        recording = Recording(plan.name, theirs)
        recording.carry_over()
        runs().open[theirs.id] = recording
        runs().catch_up(recording)
        facts = {"id": theirs.id, "name": theirs.name, "entity": theirs.entity, "project": theirs.project}
        config = theirs.config.as_dict() if plan.resumes_by_itself else {}
        siblings.tell_of_run("wandb", {**facts, "dir": theirs.dir, "config": config})
    return theirs


def take_answer(original: Any, self: Any, answer: Any) -> None:
    """A server gives a continued run the config that it had at the end. The script expects what it has passed."""
    plan = runs().plans.get(answer.run_id)
    if plan and names.recall(plan.name) and not plan.resumes_by_itself:
        answer.ClearField("config")
        answer.resumed = False
    original(self, answer)


def report(original: Any, self: Any, request: Any) -> None:
    if not (recording := runs().open.get(self._stream_id)):
        original(self, request)
    elif not session().is_beginning_epoch_again():
        recording.history.report(request)


def finish(original: Any, self: Any, exit_code: int | None = None) -> None:
    recording = runs().open.pop(self._settings.run_id, None)
    original(self, exit_code)
    if recording:
        recording.closed()
        session().names.ended.add(recording.name)
        if not exit_code and names.is_labelled(recording.name):
            names.note(f"{recording.name}/state", FINISHED)
