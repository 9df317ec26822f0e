"""Optuna on the script's own storage. The chief opens each trial there, and a searcher draws its values and runs it."""

import itertools
import time
from contextlib import suppress
from typing import Any, NoReturn

import optuna
from optuna.trial import TrialState

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.search import role, storages
from tflaunch.worker.search.chief import Chief
from tflaunch.worker.search.line import Message
from tflaunch.worker.search.searcher import IDLE_PAUSE, Searcher

TAG = "tflaunch:search"  # a system attribute of the study and the trials that this search has made
ON_A_SERVER = (
    'Give `create_study` a database that all hosts reach, such as storage="postgresql://HOST/DB", '
    "or search on one machine"
)

_unnamed = per_run(itertools.count)
_handed: Local[int | None] = Local(None)


def create_study(original: Any, **kwargs: Any) -> Any:
    search = role.search()
    if role.state().has_begun:
        return original(**kwargs)
    kwargs["study_name"] = kwargs.get("study_name") or f"no-name-{search.id}-{next(_unnamed())}"
    try:
        study = original(**kwargs)
    except optuna.exceptions.DuplicatedStudyError:
        study = original(**{**kwargs, "load_if_exists": True})
        if not run.is_searcher and study._storage.get_study_system_attrs(study._study_id).get(TAG) != search.id:
            raise
    if not run.is_searcher:
        study._storage.set_study_system_attr(study._study_id, TAG, search.id)
    return study


def unless_repeated(original: Any, *args: Any, **kwargs: Any) -> None:
    if not role.is_repeating():
        original(*args, **kwargs)


def next_waiting(original: Any, self: Any) -> Any:
    return original(self) if _handed.get() is None else _handed.get()


def optimize(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    arguments = arguments_of(original, self, args, kwargs, defaults=True)
    if not role.begin():
        original(self, **arguments)
    elif run.is_searcher:
        searcher = Searcher()
        searcher.work(lambda: _take_trials(searcher, original, self, arguments))
    elif role.state().earlier == "over":
        role.end()
    else:
        _check_storage(self._storage)
        chief = Chief()
        chief.serve(_Trials(self, arguments["n_trials"], arguments["timeout"], chief), "Optuna")


def _check_storage(storage: Any) -> None:
    is_apart = role.search().hosts > 1
    if storages.is_in_memory(storage):
        fix = ON_A_SERVER if is_apart else 'Give `create_study` a storage, such as storage="sqlite:///study.db"'
        run.refuse(f"the Optuna study is kept in memory, which the searchers cannot share. {fix}")
    if storages.is_sqlite(storage) and is_apart:
        run.refuse(f"the Optuna study is kept in SQLite, which searchers on several hosts cannot share. {ON_A_SERVER}")


def _take_trials(searcher: Searcher, optimize: Any, study: Any, arguments: dict[str, Any]) -> None:
    def objective(trial: Any) -> Any:
        try:
            return arguments["func"](trial)
        finally:
            searcher.files.send()

    single = {"func": objective, "n_trials": 1, "timeout": None, "n_jobs": 1, "show_progress_bar": False}
    while not (given := searcher.ask({"type": "next", "stop": study._stop_flag})).get("is_over"):
        if "id" not in given:
            time.sleep(IDLE_PAUSE)
            continue
        if not _has_trial(study, given):
            _refuse_storage(searcher)
        searcher.begin_trial(given["number"])
        study.sampler.reseed_rng()  # as Optuna does for threads
        with _handed.set(given["id"]):
            optimize(study, **arguments | single)
        searcher.files.send()  # what the callbacks have written


def _has_trial(study: Any, given: Message) -> bool:
    study.get_trials(deepcopy=False)  # the storage's cache must know a trial before it can be changed
    with suppress(KeyError):
        tag = study._storage.get_trial(given["id"]).system_attrs.get(TAG)
        return bool((study.study_name, tag) == (given["study"], role.search().id))
    return False


def _refuse_storage(searcher: Searcher) -> NoReturn:
    fix = "The study's name and storage must be the same each time that the script runs"
    cause = "a searcher has opened another Optuna study than the chief's, so they cannot share it"
    searcher.ask({"type": "error", "cause": f"{cause}. {fix}. {ON_A_SERVER}", "detail": ""})
    searcher.leave()


class _Trials:
    """See `chief.Trials`. A trial whose searcher is lost waits in the storage, with the values that it had drawn."""

    def __init__(self, study: Any, count: int | None, timeout: float | None, chief: Chief) -> None:
        self._study, self._storage, self._chief = study, study._storage, chief
        self._count, self._deadline = count, None if timeout is None else time.monotonic() + timeout
        self._running: dict[int, int] = {}  # by searcher
        self._is_stopped = False
        earlier = [one for one in study.get_trials(deepcopy=False) if one.system_attrs.get(TAG) == role.search().id]
        self._begun, self._waiting = len(earlier), list[int]()
        for trial in earlier:
            self._put_back(trial._trial_id)

    def answer(self, searcher: int, request: Message) -> Message:
        self.release(searcher)
        self._is_stopped |= request["stop"]
        if self._chief.error or self.is_over():
            return {"is_over": True}
        if (chosen := self._choose()) is None:
            return {}
        self._running[searcher] = chosen
        return {"id": chosen, "number": self._storage.get_trial(chosen).number, "study": self._study.study_name}

    def _choose(self) -> int | None:
        while self._waiting:
            with suppress(optuna.exceptions.UpdateFinishedTrialError):
                if self._storage.set_trial_state_values(chosen := self._waiting.pop(0), TrialState.RUNNING):
                    return chosen
        if not self._wants_more():
            return None
        self._begun += 1
        if (queued := self._study._pop_waiting_trial_id()) is not None:
            self._storage.set_trial_system_attr(queued, TAG, role.search().id)
            return int(queued)
        template = optuna.create_trial(state=TrialState.RUNNING, system_attrs={TAG: role.search().id})
        return int(self._storage.create_new_trial(self._study._study_id, template))

    def _wants_more(self) -> bool:
        if self._is_stopped or (self._deadline is not None and time.monotonic() >= self._deadline):
            return False
        # GridSampler would give a point that still runs to a second searcher. Alone, a process never sees one running.
        grid = getattr(self._study.sampler, "_n_min_trials", None)
        if grid and self._running and self._storage.get_n_trials(self._study._study_id) >= grid:
            return False
        return self._count is None or self._begun < self._count

    def release(self, searcher: int) -> None:
        if (held := self._running.pop(searcher, None)) is None or self._put_back(held):
            return
        trial = self._storage.get_trial(held)
        if trial.state == TrialState.COMPLETE:
            self._study._log_completed_trial(trial.values, trial.number, trial.params)

    def _put_back(self, trial_id: int) -> bool:
        """False if it has ended."""
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            if not self._storage.get_trial(trial_id).state.is_finished():
                self._storage.set_trial_state_values(trial_id, TrialState.WAITING)
                self._waiting.append(trial_id)
                return True
        return False

    def is_over(self) -> bool:
        return not (self._running or self._waiting or self._wants_more())

    def folder(self, trial: str) -> str:
        raise KeyError(trial)
