"""The patches of Optuna, which only `tflaunch tune` makes."""

from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.search import of_optuna

PATCHES: Table = {
    "optuna": [
        *(
            Patch(f"{module}:{name}", replacement, why=why)
            for module in ("optuna", "optuna.study")
            for name, replacement, why in [
                ("create_study", of_optuna.create_study, "all must open the one study that the chief has made"),
                ("delete_study", of_optuna.unless_repeated, "a searcher would delete the study under way"),
            ]
        ),
        Patch("optuna:Study.add_trial", of_optuna.unless_repeated, why="each searcher would enqueue it again"),
        Patch(
            "optuna:Study.optimize", of_optuna.optimize, why="each searcher would make all trials, with equal values"
        ),
        Patch(
            "optuna:Study._pop_waiting_trial_id", of_optuna.next_waiting, why="the chief must know who has which trial"
        ),
    ]
}
