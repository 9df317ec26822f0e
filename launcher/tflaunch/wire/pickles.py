"""Pickling a function's call for the workers, and its return value for the caller.

It imports no framework: an object of one can only be met where that is loaded already.
"""

import io
import linecache
import pkgutil
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

_LIBRARIES = ("builtins", "keras", "numpy", "tensorflow", "tf_keras", "tflaunch", *sys.stdlib_module_names)


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        self._data = io.BytesIO()
        super().__init__(self._data)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._data.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "_unpickle_model"):  # Keras pickles a class's name, and not the class
            return _with_custom_objects, (_own_code(value), *value.__reduce__())
        return super().reducer_override(value)


class CallPickler(_Pickler):
    """Also gathers the `sources` of the code that it pickles, which AutoGraph, tracebacks and checkpoints need."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, str] = {}
        self.classes: list[type] = []  # those that the caller's own `__main__` defines

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            self.classes.append(value)
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        # The worker takes a name such as <ipython-input-3> for a library's.
        name = value.co_filename.strip("<>")
        if name not in self.sources:
            self.sources[name] = "".join(linecache.getlines(value.co_filename))
        return self.dispatch_table[types.CodeType](value.replace(co_filename=name))


class ResultPickler(_Pickler):
    """Names the caller's own classes and functions. By value, cloudpickle would replace their methods with copies."""

    def __init__(self, received: Mapping[str, object]) -> None:
        super().__init__()
        self._names = {id(value): name for name, value in received.items()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__" and id(value) in self._names:
            return pkgutil.resolve_name, (f"__main__:{self._names[id(value)]}",)
        return super().reducer_override(value)


def _is_own(value: object) -> bool:
    return str(getattr(value, "__module__", "builtins")).partition(".")[0] not in _LIBRARIES


def _own_code(model: object) -> list[Any]:
    """The classes and functions in a Keras object that are not a framework's."""
    found, seen, waiting = {}, {}, [model]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            waiting += value.values()
        elif isinstance(value, list | tuple | set):
            waiting += value
        elif isinstance(value, type | types.FunctionType):
            found.update({id(value): value} if _is_own(value) else {})
        elif hasattr(type(value), "get_config") or type(value).__module__.startswith("keras."):
            waiting += [type(value), *getattr(value, "__dict__", {}).values()]
    return list(found.values())


def _with_custom_objects(code: list[Any], load: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    saving = sys.modules["keras"].saving
    names = {name: one for one in code for name in (one.__name__, saving.get_registered_name(one))}
    with saving.custom_object_scope(names):
        return load(*args)


def global_settings(*, with_seeds: bool) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """The calls that give a worker what this process has set in Keras, as a direct call would find it."""
    if not (keras := sys.modules.get("keras")):
        return []
    config = keras.config
    registered = {name: one for name, one in keras.saving.get_custom_objects().items() if one.__module__ == "__main__"}
    calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = [
        (config.set_floatx, (config.floatx(),)),
        (config.set_epsilon, (config.epsilon(),)),
        (config.set_image_data_format, (config.image_data_format(),)),
        (config.set_dtype_policy, (config.dtype_policy().name,)),
        (_register, (registered,)),
    ]
    context = sys.modules.get("tensorflow.python.eager.context")
    if with_seeds and context and (seed := context.global_seed()) is not None:
        has_keras_seed = keras.src.backend.common.global_state.get_global_attribute("global_random_seed") == seed
        calls.append((_seed, (seed, has_keras_seed, random.getstate(), sys.modules["numpy"].random.get_state())))
    return calls


def _register(objects: dict[str, Any]) -> None:
    sys.modules["keras"].saving.get_custom_objects().update(objects)


def _seed(seed: int, is_of_keras: bool, of_python: Any, of_numpy: Any) -> None:
    (sys.modules["keras"].utils.set_random_seed if is_of_keras else sys.modules["tensorflow"].random.set_seed)(seed)
    random.setstate(of_python)
    sys.modules["numpy"].random.set_state(of_numpy)
