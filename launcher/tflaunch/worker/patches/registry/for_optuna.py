"""The patches of Optuna: for the searchers of `tflaunch tune`, or else for a run's recovery."""

from functools import partial

from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.search import of_optuna, replayed_studies, role

_tune = partial(Patch, when=role.is_given)
_up = partial(Patch, when=lambda: not role.is_given())
_MODULES = ("optuna", "optuna.study")

_SEARCHERS = [
    *(_tune(f"{one}:create_study", of_optuna.create_study, why="all must open the chief's study") for one in _MODULES),
    *(_tune(f"{one}:delete_study", of_optuna.unless_repeated, why="it may be under way") for one in _MODULES),
    _tune("optuna:Study.add_trial", of_optuna.unless_repeated, why="each searcher would enqueue it again"),
    _tune("optuna:Study.optimize", of_optuna.optimize, why="each searcher would make all trials, with equal values"),
    _tune("optuna:Study._pop_waiting_trial_id", of_optuna.next_waiting, why="the chief must know who has which trial"),
]
_AGAIN = "each attempt would add all trials again"
_RECOVERY = [
    *(_up(f"{one}:create_study", replayed_studies.create_study, why=_AGAIN) for one in _MODULES),
    *(_up(f"{one}:load_study", replayed_studies.open_study, why=_AGAIN) for one in _MODULES),
    _up("optuna:Study.ask,add_trial", replayed_studies.add_trial, why="only this run's own trials may be taken back"),
    _up("optuna:Trial.report", replayed_studies.report, why="a pruner would miss the epochs before the checkpoint"),
    _up("optuna:Study.optimize", replayed_studies.optimize, why="a trial that is not trained again reports nothing"),
    _up("optuna:Study.tell", replayed_studies.tell, why="a trial that is not trained again reports nothing"),
]
PATCHES: Table = {"optuna_searchers": _SEARCHERS, "optuna_recovery": _RECOVERY}
