"""Pickling a Keras object as a `.keras` file, with what that format lacks.

The file has only the names of the user's classes and functions, so those go along. Nor can it describe a subclass that
has no `get_config`, so a worker notes how each was made, and it is made again in that way.
"""

import io
import pickle
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from inspect import Parameter, signature
from typing import Any

_LIBRARIES = ("builtins", "keras", "numpy", "tensorflow", "tf_keras", "tflaunch", *sys.stdlib_module_names)
_SAVING = "keras.src.saving.saving_lib"
_RECIPE = "tflaunch_recipe"

_recipes: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def note_recipe(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """In place of a layer's `__new__`."""
    layer = original(cls, *args, **kwargs)
    if _lacks(cls, "get_config"):
        _recipes[layer] = cls, args, kwargs, sys.modules["keras"].config.dtype_policy().name
    return layer


def _is_own(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _lacks(cls: type, method: str) -> bool:
    """Whether it is the user's class, and has the method only from Keras."""
    return _is_own(cls) and not any(method in vars(base) for base in cls.__mro__ if _is_own(base))


def reduce(value: Any, dumps: Callable[[object], bytes]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`dumps` pickles apart from the rest, since a model's argument may be a part of that very model."""
    parts, recipes = list(_parts(value)), list[bytes]()
    with ExitStack() as undo:

        def override(one: Any, method: str, result: Any) -> None:
            vars(one)[method] = lambda: result
            undo.callback(vars(one).pop, method)

        for one in (one for one in parts if hasattr(type(one), "_flatten_layers")):
            if one in _recipes:
                override(one, "get_config", {_RECIPE: len(recipes), "name": one.name, "trainable": one.trainable})
                recipes.append(dumps(_recipes[one]))
            elif _loses_arguments(one):
                raise TypeError(f"{type(one).__name__} has no get_config, so Keras does not know its arguments")
            if getattr(one, "compiled", False) and not _can_compile_again(one):
                override(one, "get_compile_config", None)
        sys.modules[_SAVING]._save_model_to_fileobj(value, file := io.BytesIO())
    code = [one for one in parts if isinstance(one, type | types.FunctionType) and _is_own(one)]
    return _load, (file.getvalue(), code, recipes)


def _loses_arguments(layer: Any) -> bool:
    """Keras would make such a model again with its default arguments, and say nothing."""
    if not (_lacks(type(layer), "get_config") and hasattr(layer, "fit")) or _lacks(type(layer), "__init__"):
        return False
    named = (one for one in signature(layer.__init__).parameters.values() if one.name != "name")
    return any(one.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) for one in named)


def _can_compile_again(model: Any) -> bool:
    if _is_own(type(model)) and not _lacks(type(model), "compile") and _lacks(type(model), "compile_from_config"):
        return False
    try:
        model.get_compile_config()
    except NotImplementedError:  # as from a schedule without `get_config`
        return False
    return True


def _parts(root: object) -> Iterator[Any]:
    """The Keras objects inside one, their classes, and the functions that they hold."""
    seen, waiting = {}, [root]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            waiting += value.values()
        elif isinstance(value, list | tuple | set):
            waiting += value
        elif isinstance(value, type | types.FunctionType):
            yield value
        elif hasattr(type(value), "get_config") or type(value).__module__.startswith("keras."):
            yield value
            waiting += [type(value), *getattr(value, "__dict__", {}).values()]


@dataclass
class _Maker:
    """Stands for a class while Keras loads."""

    cls: Any
    recipes: list[bytes]

    def from_config(self, config: dict[str, Any]) -> Any:
        if _RECIPE not in config:
            return self.cls.from_config(config)
        cls, args, kwargs, policy = pickle.loads(self.recipes[config[_RECIPE]])
        settings = sys.modules["keras"].config
        with ExitStack() as undo:
            undo.callback(settings.set_dtype_policy, settings.dtype_policy())
            settings.set_dtype_policy(policy)
            layer = cls(*args, **kwargs)
        layer.name = config["name"]
        if not config["trainable"]:
            layer.trainable = False
        return layer


def _load(data: bytes, code: list[Any], recipes: list[bytes]) -> Any:
    keras, names = import_module("keras"), dict[str, Any]()
    for one in code:
        is_made = recipes and isinstance(one, type) and issubclass(one, keras.Layer) and _lacks(one, "get_config")
        names |= dict.fromkeys(
            (one.__name__, keras.saving.get_registered_name(one)), _Maker(one, recipes) if is_made else one
        )
    load = partial(sys.modules[_SAVING]._load_model_from_fileobj, custom_objects=None, safe_mode=False)
    with keras.saving.custom_object_scope(names):
        try:
            return load(io.BytesIO(data), compile=True)
        except TypeError:  # as from a loss without `get_config`
            model = load(io.BytesIO(data), compile=False)
            warnings.warn(f"Keras cannot compile {model.name} again, so it comes uncompiled", stacklevel=1)
            return model
