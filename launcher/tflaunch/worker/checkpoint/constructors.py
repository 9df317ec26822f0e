"""Making the config of a script's own class fit its constructor, so that an exported model is made again as it was.

For a class without `get_config`, Keras keeps the constructor's arguments. But `Model.__new__` does not pass them on, so
a model's config has the defaults in their place, and would load as another model.
"""

import copy
import inspect
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import tensorflow as tf

from tflaunch.worker.core.runtime import per_run

SCALARS = (bool, int, float, str, type(None))
_arguments = per_run(weakref.WeakKeyDictionary[Any, dict[str, Any] | None])  # None where a config cannot hold them


def is_of_keras(module: Any) -> bool:
    return str(module).partition(".")[0] in ("keras", "tf_keras")


def note_arguments(original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = original(cls, *args, **kwargs)
    if not is_of_keras(cls.__module__):
        with suppress(TypeError):  # it may have no hash yet
            _arguments()[model] = _plain_arguments(cls, args, kwargs)
    return model


def _plain_arguments(cls: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    with suppress(TypeError, ValueError):
        signature = inspect.signature(cls.__init__)
        bound = signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind == inspect.Parameter.POSITIONAL_ONLY or (kind == inspect.Parameter.VAR_POSITIONAL and value):
                return None
            if kind != inspect.Parameter.VAR_POSITIONAL:
                named |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
        if all(isinstance(value, SCALARS) for value in tf.nest.flatten(named)):
            return copy.deepcopy({name: value for name, value in named.items() if name != "name"})
    return None


@contextmanager
def true_arguments(saveables: Iterable[Any]) -> Iterator[None]:
    """While it lasts, a model without a `get_config` of its own gives the arguments that the script gave it."""
    known = {id(model): arguments for model, arguments in _arguments().items()}
    with ExitStack() as stack:
        for model in (one for one in saveables if id(one) in known and is_of_keras(one.get_config.__module__)):
            vars(model)["get_config"] = partial(_config, model, known[id(model)])
            stack.callback(vars(model).pop, "get_config")
        yield


def _config(model: Any, arguments: dict[str, Any] | None) -> dict[str, Any]:
    config = type(model).get_config(model)
    if "layers" in config:  # it is made again from its graph
        return dict(config)
    if arguments is None:
        raise ValueError(f"{type(model).__name__} has no get_config, and was given more than numbers and text")
    return {**config, **arguments}


def fit_config(cls: Any, config: dict[str, Any]) -> None:
    """Keras lists `trainable` and `dtype` even for a class that takes neither, and then cannot load its own file."""
    if not is_of_keras(getattr(cls, "from_config", cls).__module__) or "layers" in config:
        return
    signature = inspect.signature(cls.__init__)
    if not any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values()):
        dtype = config.get("dtype")
        is_plain = (dtype["config"].get("name") if isinstance(dtype, dict) else dtype) == "float32"
        for key in {"name", "trainable", *["dtype"] * is_plain} - signature.parameters.keys():
            config.pop(key, None)
    try:
        signature.bind(None, **config)
    except TypeError as error:
        raise ValueError(f"{cls.__name__} cannot be made again from its get_config: {error}") from None
