"""Importing TensorFlow ahead of the script, and knowing where that would change what the script does."""

import ast
import gc
import importlib
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from tflaunch.wire import targets
from tflaunch.worker.core.environment import READ_BY_LIBRARIES
from tflaunch.worker.core.frames import FRAMEWORKS
from tflaunch.worker.patches import registry

_READ_AT_IMPORT = (*READ_BY_LIBRARIES, "MPL", "PROTOCOL_B")
_READ_LATER = ("TF_CONFIG", "TF_FOLDER", "TF_NUM_", "TF_FORCE_GPU_ALLOW_GROWTH")
_INSTALLS = re.compile(r"get_ipython\(\).*\b(pip3?|conda|mamba|uv)\b.*(install|add|sync)")
# Slow to import, and safe to fork after. Loaded only for a script that names them.
_EXTRAS = {"tf_keras": "tf_keras", "TensorBoard": "tensorboard.summary.v2", "sklearn": "sklearn.model_selection"}


def import_env(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a library may read once, when it is imported."""
    read = (key for key in env if key.startswith(_READ_AT_IMPORT) and not key.startswith(_READ_LATER))
    return {"KERAS_BACKEND": "tensorflow", **{key: env[key] for key in read}}


@dataclass(frozen=True)
class Preload:
    env: dict[str, str]  # under which TensorFlow was imported
    added: dict[str, str]  # to the environment, by the imports themselves

    def suits(self, script: str) -> bool:
        """False if a neighbour of the script is named like a loaded module. Under `python` the neighbour would win."""
        folder = str(targets.import_root(script, "."))
        return not any(module.name in sys.modules for module in pkgutil.iter_modules([folder]))


def preload(script: str, known_env: dict[str, str] | None) -> Preload | None:
    """Import TensorFlow and Keras. None if forking would not be safe, or if it fails: a cold worker reports that."""
    if sys.platform != "linux" or os.environ.get("TFLAUNCH_COLD_START") == "1":
        return None
    source = _opening(script)
    if targets.kind(script) == "notebook" and _INSTALLS.search(source):  # perhaps another Keras than is there now
        return None
    original = dict(os.environ)
    os.environ.update(known_env or {})
    if known_env is None:
        _copy_literal_settings(source)
    before = dict(os.environ)
    gc.disable()  # collecting during the import finds nothing, and takes a tenth of its time
    try:
        import keras
        from tensorflow.python.eager import context
        from tensorflow.python.framework import kernels

        kernels.get_all_registered_kernels()  # the first look at them is slow, and starts nothing

        for word, module in _EXTRAS.items():
            if word in source:
                with suppress(ImportError):
                    importlib.import_module(module)
        for package in ("tensorflow", "keras"):
            registry.table(package)
        # Any op starts thread pools, which a child would inherit without their threads.
        if context.context()._initialized or threading.active_count() > 1 or keras.backend.backend() != "tensorflow":
            return None
        return Preload(import_env(before), {key: value for key, value in os.environ.items() if key not in before})
    except Exception:
        return None
    finally:
        os.environ.clear()
        os.environ.update(original)
        gc.freeze()  # or a child's first collection would copy every page
        gc.enable()


def _opening(script: str) -> str:
    """The Python that runs first. A worker reports what is wrong with it."""
    with suppress(OSError, ImportError, ValueError):
        sources = [path.read_bytes() for path in targets.files(script, ".")]
        if targets.kind(script) != "notebook":
            return b"\n".join(sources).decode(errors="replace")
        return importlib.import_module("tflaunch.wire.notebooks").as_script(sources[0])
    return ""


def _copy_literal_settings(source: str) -> None:
    """Guess from `os.environ["X"] = "y"` lines what the script will set before its import. A miss costs only time."""
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            match statement:
                case ast.Import(names=names) if any(name.name.partition(".")[0] in FRAMEWORKS for name in names):
                    return
                case ast.ImportFrom(module=str(module)) if module.partition(".")[0] in FRAMEWORKS:
                    return
                case ast.Assign([ast.Subscript(target, ast.Constant(str(key)))], ast.Constant(str(value))):
                    if ast.unparse(target).endswith("environ"):
                        os.environ[key] = value
                case ast.Expr(ast.Call(function, [ast.Constant(str(key)), ast.Constant(str(value))])):
                    if ast.unparse(function).endswith("environ.setdefault"):
                        os.environ.setdefault(key, value)
