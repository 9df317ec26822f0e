"""Every change that the worker makes to other packages, each with its reason, and when it is made.

There is one table for each package. Nothing outside this registry sets an attribute of another's module or class.
"""

import os
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from tflaunch.worker.core.frames import FRAMEWORKS, TUNERS
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.upstream import refuse_missing
from tflaunch.worker.patches.registry import for_files, for_python, for_verify
from tflaunch.worker.patches.registry.patch import Missing, Patch, Table

# Names groups of patches to leave out. It is for tests, which show that each is needed and that the checks notice.
SWITCH = "TFLAUNCH_DISABLE_CORRECTIONS"
_OF_PYTHON = ("bz2", "logging.handlers", "pdb", "sqlite3", "tarfile", "urllib.request", "zipfile")
_TRACKERS = ("clearml", "mlflow", "wandb")
PACKAGES = (*_OF_PYTHON, "h5py", "numpy", "numpy.random", "pandas", *FRAMEWORKS, *_TRACKERS, *TUNERS)

_patched = per_run(set[str])


def table(package: str) -> Table:
    """The patches of "python" or one of `PACKAGES`. Reading the table of a framework loads that framework."""
    beneath = {"harmless": for_verify.PATCHES.get(package, []), "files": for_files.PATCHES.get(package, [])}
    return {**beneath, **_own_table(package)}


def _own_table(package: str) -> Table:
    match package:
        case "tensorflow":
            from tflaunch.worker.patches.registry.for_tensorflow import PATCHES
        case "keras":
            from tflaunch.worker.patches.registry.for_keras import PATCHES
        case "tf_keras":
            from tflaunch.worker.patches.registry.for_tf_keras import PATCHES
        case "clearml":
            from tflaunch.worker.patches.registry.for_clearml import PATCHES
        case "mlflow":
            from tflaunch.worker.patches.registry.for_mlflow import PATCHES
        case "wandb":
            from tflaunch.worker.patches.registry.for_wandb import PATCHES
        case "keras_tuner":
            from tflaunch.worker.patches.registry.for_keras_tuner import PATCHES
        case "optuna":
            from tflaunch.worker.patches.registry.for_optuna import PATCHES
        case _:
            return for_python.TABLES.get(package, {})
    return PATCHES


def apply(package: str, undo: ExitStack) -> None:
    """Patch a package that is loaded. Closing `undo` takes the patches off again."""
    disabled = os.environ.get(SWITCH, "").split(",")
    for name, patches in table(package).items():
        if name in disabled:
            run.notice(f"the correction {name} is switched off by {SWITCH}, so the result may be wrong")
            continue
        for patch in patches:
            try:
                if patch.when():
                    patch.apply(undo)
            except Missing as missing:
                refuse_missing(str(missing))


def install() -> None:
    """Patch Python now, and each package when the script has imported it."""
    _patch("python")
    with suppress(ImportError):  # TensorFlow is then missing too, which the script's own import will say
        import wrapt

        for package in PACKAGES:
            if package != "keras_tuner" or run.settings.search:  # its table loads gRPC
                wrapt.register_post_import_hook(_on_import, package)


def _on_import(module: ModuleType) -> None:
    if module.__name__ not in FRAMEWORKS:
        _patch(module.__name__)
        return
    # TensorFlow and Keras import each other, so wait until no other is half loaded.
    loaded = [sys.modules[package] for package in FRAMEWORKS if package in sys.modules]
    if not any(getattr(other.__spec__, "_initializing", False) for other in loaded if other is not module):
        for other in loaded:
            _patch(other.__name__)


def _patch(package: str) -> None:
    if package in _patched():
        return
    _patched().add(package)
    seed = run.settings.training.seed  # given first, or the patches would take it for the script's own
    match package:
        case "python":
            random.seed(seed)
        case "numpy.random":
            sys.modules[package].seed(seed)
        case "tensorflow":
            sys.modules[package].random.set_seed(seed)
        case "keras" if (backend := sys.modules[package].backend.backend()) != "tensorflow":
            run.refuse(f"Keras is set to the {backend} backend, and tflaunch needs KERAS_BACKEND=tensorflow")
    apply(package, ExitStack())


def before_first_import(callback: Callable[[], None]) -> None:
    """Call back once, when the script first imports a framework that the fork server has loaded already."""
    undo = ExitStack()

    def watch(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        importer = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        if name.partition(".")[0] in FRAMEWORKS and importer not in (*FRAMEWORKS, "tflaunch"):
            undo.close()
            callback()
        return original(name, *args, **kwargs)

    Patch("builtins:__import__", watch, why="no import hook is called for a module that is loaded").apply(undo)
