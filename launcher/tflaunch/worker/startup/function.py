"""Calling the function that `tflaunch.launch` has packed, and keeping what it returns on the chief."""

import importlib
import json
import os
import pickle
import sys
import zipfile
from types import ModuleType
from typing import Any

from tflaunch.store.files import write_atomically
from tflaunch.worker.core import sources
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import words


def execute(main: ModuleType) -> None:
    with zipfile.ZipFile(run.paths.call) as archive:
        about, call = json.loads(archive.read("about.json")), archive.read("call.pickle")
    if (theirs := tuple(about["python"])) != sys.version_info[:2]:
        run.refuse(
            "the function was compiled by Python {}.{}, and {} is {}.{}. ".format(
                *theirs, sys.executable, *sys.version_info[:2]
            )
            + "Give the workers the same version, or launch a script"
        )
    sys.path.insert(0, str(run.paths.call))
    pickles = importlib.import_module("tflaunch.wire.pickles")
    del sys.path[0]
    sys.path[1:1] = (os.path.abspath(folder) for folder in about["path"] if os.path.abspath(folder) not in sys.path)
    for name, source in about["sources"].items():
        sources.register(name, source)
    _, function, args, kwargs, seeds, classes = pickle.loads(call)
    del call
    for seed, values in seeds:
        seed(*values)
    # Checkpoints look here for random generators, and pickle for classes.
    scope = getattr(function, "__globals__", {})
    received = {name: one for name, one in classes.items() if name.isidentifier()}
    received |= {name: scope[name] for name in scope if scope["__name__"] == "__main__" and not name.startswith("__")}
    vars(main).update(received)
    value = function(*args, **kwargs)
    if run.is_chief and run.reporter.is_worker:
        _keep(pickles.ResultPickler(received), value)


def _keep(pickler: Any, value: object) -> None:
    """A value that cannot be pickled is no reason to train again."""
    try:
        data = pickler.dumps((value, None))
    except Exception as error:
        problem = f"the function's return value cannot be pickled ({type(error).__name__}: {words(error)})"
        run.notice(problem)
        data = pickle.dumps((None, problem))
    write_atomically(run.paths.result, data)
