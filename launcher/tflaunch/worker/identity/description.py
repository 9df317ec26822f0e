"""Writing down a script's objects as named, short texts that are the same in every worker and attempt.

What Keras knows as a configuration goes under `settings`. What the user's own code holds or reads goes under `extras`.
Those can be mere state, such as a counter or a log folder, so a difference in them proves less.
"""

import argparse
import dis
import enum
import functools
import hashlib
import inspect
import json
import os
import re
import sys
import time
import types
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.core.frames import FRAMEWORKS, is_user_file
from tflaunch.worker.core.runtime import LOADED_AT
from tflaunch.worker.core.variables import as_array, backing, is_variable
from tflaunch.worker.files.names import CLOCK

CODE, GLOBAL = "<code>", "<global>"  # in a key
READ_BYTES = 2**28  # from disk, for one description

_DEPTH = 24
_LONG = 32  # items, beyond which a container is summed up
_BLOCK = 2**24  # bytes
# Keras numbers the names of layers in the order in which they are made, and a graph's configuration uses them.
_NOT_SETTINGS = {"name", "shared_object_id", "build_config", "compile_config", "inbound_nodes", "module"}
_NOT_SETTINGS |= {"input_layers", "output_layers", "registered_name"}
_KERAS_STATE = {"name", "_name", "built", "history", "stop_training", "optimizer", "params", "_model", "loss"}
_KERAS_STATE |= {"train_function", "test_function", "predict_function", "_losses", "_layers", "_metrics"}
_OF_THE_PROCESS = re.compile(r"(?i)(^|_)(rank|attempt|pid|chief|verbose|debug|task_id|task_index|worker_id)($|_)")
_NOT_TRAINING = ("on_train_end", "on_predict", "predict_step", "get_config", "from_config")
_GROWS = {"append", "extend", "add", "update", "setdefault", "pop"}
_PATH = re.compile(r"/|\.[A-Za-z][A-Za-z0-9]{0,4}$")
_CLOCK_OR_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|" + CLOCK.pattern)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(array: Any) -> int:
    """Of all of an array's values, a block at a time, so that it is not copied whole."""
    array = as_array(array)
    if array.dtype.hasobject:
        plain = (item if isinstance(item, str | bytes | int | float) else _inner(item) for item in array.flat)
        return zlib.crc32(repr(list(plain)).encode(errors="replace"))
    rows, total = np.atleast_1d(array), 0
    step = max(1, _BLOCK * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(rows), step):
        total = zlib.crc32(rows[start : start + step].tobytes(), total)
    return total


def _inner(item: Any) -> Any:
    return checksum(item) if isinstance(item, np.ndarray | np.generic | list | tuple) else type(item).__name__


def user_classes(cls: type) -> list[type]:
    files = ((base, getattr(sys.modules.get(base.__module__), "__file__", None)) for base in cls.__mro__)
    return [base for base, file in files if file and _is_users_code(base.__module__, file)]


def _is_users_code(module: str | None, file: str) -> bool:
    """Whether the user wrote it. A framework is a library wherever it is installed, as with `--target`."""
    return is_user_file(file) and (module or "").partition(".")[0] not in FRAMEWORKS


def is_layer(value: Any) -> bool:
    return hasattr(type(value), "_flatten_layers")


def _is_users(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return _is_users_code(value.__globals__.get("__name__"), value.__code__.co_filename)
    return isinstance(value, functools.partial | types.MethodType) or bool(user_classes(type(value)))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.cache
def _read(code: types.CodeType) -> tuple[str, list[str], list[str]]:
    """A function's digest without its line numbers, the names that it uses, and the texts that stand in it."""
    parts = list(_codes(code))
    constants = [value for part in parts for value in part.co_consts if not isinstance(value, types.CodeType)]
    names = list(dict.fromkeys(name for part in parts for name in part.co_names))
    shown = [sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value) for value in constants]
    texts = [value for value in constants if isinstance(value, str)]
    return digest([[part.co_code.hex() for part in parts], names, shown]), names, texts


def _methods(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    for base in user_classes(cls):
        for name, member in vars(base).items():
            for holder in ("__func__", "fget", "python_function"):
                member = getattr(member, holder, member)
            if isinstance(member, types.FunctionType) and not name.startswith(_NOT_TRAINING):
                yield name, inspect.unwrap(member)


class Description:
    def __init__(self, own: Iterable[Any] = ()) -> None:
        """`own` are the layers and variables that the caller describes itself, wherever else they turn up."""
        self.settings: dict[str, str] = {}
        self.extras: dict[str, str] = {}
        self._seen = {id(one): one for one in own}  # holding them keeps their ids from being reused
        self._depth = 0

    def add(self, key: str, value: Any, *, extra: bool = False) -> None:
        self._depth += 1
        try:
            if self._depth < _DEPTH and (text := self.describe(key, value, extra)) is not None:
                (self.extras if extra else self.settings)[key] = text
        except Exception:  # a script's objects may raise anything when they are looked at
            self.extras[key] = type(value).__name__
        finally:
            self._depth -= 1

    def describe(self, key: str, value: Any, extra: bool) -> str | None:
        """The text for a value. Its members are added under keys of their own."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | bytes | os.PathLike):
            return self.text(os.fsdecode(value), extra)
        if _is_clock_reading(value) or (extra and self._is_address(value)):
            return None
        if value is None or isinstance(value, int | float | complex | enum.Enum | range | tf.DType | np.dtype):
            return repr(value)
        if isinstance(value, types.ModuleType | type):
            return value.__name__
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            return self._container(key, value, extra)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if is_variable(value):
            is_metric = value.synchronization in ("on_read", tf.VariableSynchronization.ON_READ)
            return None if is_metric else self.array(backing(value).read_value())
        if isinstance(value, np.ndarray | tf.__internal__.EagerTensor) or hasattr(type(value), "to_numpy"):
            return self.array(value)
        if is_layer(value):
            return self.other_layer(value)
        if isinstance(value, types.FunctionType):
            return self._function(key, value, extra)
        if isinstance(value, functools.partial):
            return self._container(key, [value.func, value.args, value.keywords], extra)
        if isinstance(value, types.MethodType):
            return self._container(key, [value.__func__, value.__self__], extra)
        if hasattr(type(value), "python_function"):
            return self.describe(key, value.python_function, extra)
        return self.instance(key, value, extra)

    def text(self, value: str, extra: bool) -> str | None:
        """The text for a string. A path in the user's own objects has none: it is taken for a place to write to."""
        if extra:
            return None if _PATH.search(value) else _short(repr(_CLOCK_OR_ADDRESS.sub("#", value)))
        return _short(repr(value))

    def constants(self, key: str, texts: list[str]) -> None:
        """The texts in a function's code. Its digest covers them."""

    def array(self, value: Any) -> str:
        if isinstance(value, np.memmap) and value.nbytes > READ_BYTES:
            value = value[:: value.nbytes // _BLOCK]
        array = as_array(value)
        if array.size == 1 and array.dtype.kind in "biuf":
            return repr(array.item())
        return f"an array {array.shape} with the checksum {checksum(array):08x}"

    def other_layer(self, layer: Any) -> str:
        """One beside the model, such as a teacher or a feature extractor."""
        weights = [checksum(backing(weight).read_value()) for weight in layer.weights]
        return f"a {type(layer).__name__} with the weights {digest(weights)}"

    def instance(self, key: str, value: Any, extra: bool) -> str:
        cls, attributes = type(value), dict(getattr(value, "__dict__", {}))
        is_holder = isinstance(value, argparse.Namespace | types.SimpleNamespace)
        if not (is_holder or user_classes(cls) or hasattr(cls, "get_config")):
            return cls.__name__
        methods = dict(_methods(cls))
        read = {name for method in methods.values() for name in _read(method.__code__)[1]}
        is_from_library = len(user_classes(cls)) < len(cls.__mro__) - 1 and not is_holder
        if hasattr(cls, "get_config") and not self._configuration(key, value, extra):
            read |= {name for name in attributes if not name.startswith("_")}
        for name, method in methods.items():
            self.add(f"{key}.{name}", method, extra=extra)
        for name, attribute in attributes.items():
            if not is_from_library or (name in read and name not in _KERAS_STATE):
                self.add_named(f"{key}.{name}", name, attribute)
            elif _is_users(attribute) and not is_layer(attribute):  # a configuration has only its name
                self.add(f"{key}.{name}", attribute, extra=extra)
        return cls.__name__

    def add_named(self, key: str, name: str, value: Any) -> None:
        if not _OF_THE_PROCESS.search(name):
            self.add(key, value, extra=True)

    def _configuration(self, key: str, value: Any, extra: bool) -> bool:
        if hasattr(value, "_nodes_by_depth") or hasattr(type(value), "pop"):  # a graph or a Sequential: see its layers
            return True
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # What a user's class gives Keras is no more certain than its attributes.
            extra = extra or bool(user_classes(type(value)))
            for name, setting in _cleaned(value.get_config()).items():
                self.add_named(f"{key}.{name}", name, setting) if extra else self.add(f"{key}.{name}", setting)
            return True
        return False

    def _is_address(self, value: Any) -> bool:
        """What `id` gives, or a clock in milliseconds or finer. No count or size is that large."""
        return type(value) is int and (value in self._seen or value >= 2**40)

    def _container(self, key: str, value: Any, extra: bool) -> str:
        if extra and any(map(self._is_address, value)):
            return "addresses"
        if isinstance(value, set | frozenset):
            value = sorted(item for item in map(repr, value) if " at 0x" not in item)
        if len(value) > _LONG and not isinstance(value, Mapping):
            with suppress(ValueError, TypeError):
                if isinstance(value[0], int | float | str | bytes | list | np.generic | os.PathLike):
                    items = [os.fspath(item) for item in value] if isinstance(value[0], os.PathLike) else value
                    return self.array(np.asarray(items, object if isinstance(items[0], str | bytes) else None))
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            name = name if isinstance(name, str | int | float | np.generic | tuple) else type(name).__name__
            self.add(f"{key}[{name}]", item, extra=extra)
        return f"{len(value)} values"

    def _function(self, key: str, function: types.FunctionType, extra: bool) -> str:
        function = function if _is_users(function) else inspect.unwrap(function)
        code, names, texts = _read(function.__code__)
        reached = [("default", f"{key}.defaults", (function.__defaults__, function.__kwdefaults__))]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not set yet
                reached.append((name, f"{key}.{name}", cell.cell_contents))
        if _is_users(function):
            (self.extras if extra else self.settings)[f"{key}.{CODE}"] = code
            self.constants(key, texts)
            scope = read_globals(function.__code__, function.__globals__)
            reached += [(name, f"{key}.{GLOBAL}.{name}", value) for name, value in scope.items()]
        written = _names(function.__code__, "STORE_GLOBAL", "STORE_DEREF")
        for name, path, value in reached:
            # What the function itself counts up or collects in is state, and no setting.
            if name not in written and not (isinstance(value, list | dict | set) and _GROWS & {*names}):
                self.add_named(path, name, value)
        return function.__name__


def _is_clock_reading(value: Any) -> bool:
    """Whether a number was read from a clock. Settings lie near a monotonic one too, but have few digits."""
    if not isinstance(value, int | float) or value < 10:
        return False
    clocks, age = (time.time, time.monotonic, time.perf_counter), time.monotonic() - LOADED_AT
    is_odd = value > 1e9 or round(value, 4) != value
    return is_odd and any(clock() - age - 1 <= value <= clock() for clock in clocks)


def read_globals(code: types.CodeType, scope: Mapping[str, Any]) -> dict[str, Any]:
    return {name: scope[name] for name in _names(code, "LOAD_GLOBAL") if name in scope}


@functools.cache
def _names(code: types.CodeType, *operations: str) -> list[str]:
    return [step.argval for part in _codes(code) for step in dis.get_instructions(part) if step.opname in operations]


def _cleaned(config: Any) -> Any:
    if not isinstance(config, dict):
        return [_cleaned(item) for item in config] if isinstance(config, list) and len(config) <= _LONG else config
    if config.get("class_name") == "__lambda__":  # holds the file's name and line numbers
        return {}
    return {key: _cleaned(value) for key, value in config.items() if key not in _NOT_SETTINGS}


def _short(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:50]}... {digest(text)}"
