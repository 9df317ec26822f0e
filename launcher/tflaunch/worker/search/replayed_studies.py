"""Optuna under `up`. A recovery runs the script from its first line, and each trial's `fit` finds its checkpoint.

For the sampler to draw the same trials again, a stored study is put back as the run first found it. For the pruner to
decide as before, each trial is given what it had reported in the epochs that are not trained again.
"""

import itertools
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import optuna

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files.history import history
from tflaunch.worker.search import storages

_calls = per_run(itertools.count)
_numbers = per_run(dict[str, int])  # by a study's name: which of the script's calls has opened it
_added = per_run(Counter[int])


def _note(kind: str, *rest: Any) -> None:
    if run.is_first_in_folder:
        history().note(kind, *rest, of=str(run.project))


def _refuse_shared(storage: Any) -> None:
    """Only of SQLite and of memory does each worker have its own copy."""
    if run.world > 1 and not (storages.is_in_memory(storage) or storages.is_sqlite(storage)):
        fix = "Use `tflaunch tune`, or keep the study in SQLite"
        run.refuse(f"every worker would add each trial to this Optuna storage. {fix}")


def create_study(original: Any, **kwargs: Any) -> Any:
    if isinstance(kwargs.get("storage"), optuna.storages.JournalStorage):  # which writes even to open a study
        _refuse_shared(kwargs["storage"])
    return open_study(original, **kwargs)


def open_study(original: Any, **kwargs: Any) -> Any:
    if (name := kwargs.get("study_name")) in _numbers():
        return original(**kwargs)
    number, storage = next(_calls()), optuna.storages.get_storage(kwargs.get("storage"))
    for attempt, _, earlier, count in [one for one in history().earlier("study") if one[1] == number][-1:]:
        added = [total for at, of, total in history().earlier("trials") if (at, of) == (attempt, number)]
        with suppress(KeyError):  # it was in memory, or the script has deleted it
            _rewind(storage, earlier, count, max(added, default=0))
    existing = {one.study_name for one in storage.get_all_studies()}
    study = original(**{**kwargs, "storage": storage})
    _numbers()[name := study.study_name] = number
    _note("study", number, name, storage.get_n_trials(study._study_id) if name in existing else None)
    return study


def _rewind(storage: Any, name: str, count: int | None, added: int) -> None:
    """`count` is the number of trials that the study had before this run, or None if the run has made it."""
    backend = storages.backend(storage)  # not through the cache, which would keep what is deleted
    study_id = backend.get_study_id_from_name(name)
    later = backend.get_all_trials(study_id, deepcopy=False)[count or 0 :]
    if len(later) > added or (later and count is not None and not isinstance(backend, optuna.storages.RDBStorage)):
        why = "others have added to it" if len(later) > added else "its storage cannot delete a trial"
        run.notice(
            f"the study {name} keeps the trials of the earlier attempt, since {why}. It gets more than `n_trials`"
        )
    elif count is None:
        backend.delete_study(study_id)
    elif later:
        with backend.scoped_session() as session, session.begin():
            for trial in later:
                session.delete(session.get(optuna.storages._rdb.models.TrialModel, trial._trial_id))


def add_trial(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """For `ask` and `add_trial`. It is counted first, since a kill may come at any time."""
    _refuse_shared(self._storage)
    if (number := _numbers().get(self.study_name)) is not None:
        _added()[number] += 1
        _note("trials", number, _added()[number])
    return original(self, *args, **kwargs)


@per_run
def _reported() -> dict[tuple[int, int, str], dict[int, float]]:
    found: dict[tuple[int, int, str], dict[int, float]] = defaultdict(dict)
    for _, study, trial, values, step, value in history().earlier("report"):
        found[study, trial, values][step] = value
    return found


def _key(trial: Any) -> tuple[int, int, str]:
    return _numbers().get(trial.study.study_name, -1), trial.number, repr(trial.params)


def _catch_up(trial: Any, report: Any, before: float) -> None:
    """A step that this attempt reports for itself is not taken from an earlier one."""
    skipped = _reported().get(_key(trial), {})
    for step in sorted(step for step in skipped if step <= before):
        value = skipped.pop(step)
        if step < before:
            report(value, step)


def report(original: Any, self: Any, value: Any, step: Any) -> None:
    _catch_up(self, partial(original, self), step)
    original(self, value, step)
    _note("report", *_key(self), int(step), float(value))


def _finish(trial: Any) -> None:
    store = trial.storage.set_trial_intermediate_value
    _catch_up(trial, lambda value, step: store(trial._trial_id, step, value), float("inf"))


def optimize(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    arguments = arguments_of(original, self, args, kwargs)

    def objective(trial: Any) -> Any:
        value = arguments["func"](trial)
        _finish(trial)
        return value

    original(self, **{**arguments, "func": objective})


def tell(original: Any, self: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(trial, optuna.Trial):
        _finish(trial)
    return original(self, trial, *args, **kwargs)
