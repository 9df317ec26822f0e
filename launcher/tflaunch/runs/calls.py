"""Packing a function's call for the workers, which `worker.startup.function` unpacks."""

import inspect
import io
import json
import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from tflaunch.errors import UsageError
from tflaunch.store.files import is_environment
from tflaunch.wire import keras_pickles, pickles
from tflaunch.wire.targets import name_of

FORMAT = 1


class _Setting:
    """A call that is made as it is unpickled."""

    def __init__(self, call: keras_pickles.Call) -> None:
        self._call = call

    def __reduce__(self) -> keras_pickles.Call:
        return self._call


def pack(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, with_seeds: bool) -> bytes:
    """A zip file. It holds cloudpickle too, since only the same version can read the call, and a host may have none."""
    _check_arguments(function, args, kwargs)
    pickler = pickles.CallPickler()
    try:
        # The settings come first, since the models among the rest are built under them. The classes are known last.
        settings = [_Setting(call) for call in keras_pickles.settings()]
        seeds = keras_pickles.seeds() if with_seeds else []
        call = pickler.dumps((settings, function, args, kwargs, seeds, pickler.classes))
    except Exception as error:
        culprit = next((what for what, value in _parts(function, args, kwargs) if not _pickles(value)), None)
        cause = f"{culprit or 'something that it uses'} cannot be pickled ({type(error).__name__}: {error})"
        raise UsageError(
            f"cannot send {name_of(function)} to the workers, because {cause}. Make that inside the function."
        ) from None
    if pair := keras_pickles.entangled(pickler.keras_objects):
        shared = f"{pair[0].name} and {pair[1].name} share layers or an optimizer, and would each arrive with a copy"
        raise UsageError(f"cannot send {name_of(function)} to the workers, because {shared}. Build them inside it.")
    about = {"format": FORMAT, "python": sys.version_info[:2], "path": _own_path(), "sources": pickler.sources}
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("about.json", json.dumps(about))
        archive.writestr("call.pickle", call)
        for path in Path(cloudpickle.__file__).parent.glob("*.py"):
            archive.writestr(f"cloudpickle/{path.name}", path.read_bytes())
    return data.getvalue()


def _check_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"calling {name_of(function)} does not run it, as it is a generator or `async`. Wrap it.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"`args` and `kwargs` do not fit {name_of(function)}: {error}.") from None
    except ValueError:  # a builtin may have no signature
        pass


def _own_path() -> list[str]:
    """Where this process finds the user's modules. A folder of the project's lies elsewhere on a host."""
    folders = (Path(entry).absolute() for entry in sys.path)
    own = (one for one in folders if one.is_dir() and not one.is_relative_to(sys.base_prefix + "/lib"))
    own = (one for one in own if not one.name.endswith("-packages") and not any(map(is_environment, one.parents[:4])))
    return [os.path.relpath(one) if one.is_relative_to(Path.cwd()) else str(one) for one in own]


def _parts(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((f"args[{index}]", value) for index, value in enumerate(args))
    yield from ((f"the argument `{name}`", value) for name, value in kwargs.items())
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        yield from ((f"the variable `{name}`", value) for name, value in {**used.nonlocals, **used.globals}.items())


def _pickles(value: object) -> bool:
    try:
        pickles.CallPickler().dumps(value)
    except Exception:
        return False
    return True
