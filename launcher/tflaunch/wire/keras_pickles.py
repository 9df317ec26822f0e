"""What a pickle would lose of Keras's state: the ties between its objects, and its settings for the process.

It imports no framework: an object of one can only be met where that is loaded already.
"""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

Call = tuple[Callable[..., Any], tuple[Any, ...]]


def is_saveable(value: object) -> bool:
    return hasattr(type(value), "_unpickle_model")


def has_state(value: object) -> bool:
    return is_saveable(value) or ("keras" in sys.modules and isinstance(value, sys.modules["keras"].Variable))


# Objects inside others. Pickled by itself, a model's layer or optimizer would arrive as a copy that it does not use.


def _members(owner: Any) -> dict[str, list[Any]]:
    layers = owner._flatten_layers(include_self=False) if hasattr(owner, "_flatten_layers") else []
    return {
        "layers": layers,
        "weights": list(getattr(owner, "weights", [])),
        "optimizer": [owner.optimizer] if getattr(owner, "optimizer", None) else [],
    }


def references(objects: Sequence[Any]) -> dict[int, Call]:
    """By id, the way to each that is part of another."""
    wanted = {id(one) for one in objects}
    return {
        id(member): (_member, (owner, kind, index, type(member).__name__))
        for owner in objects
        for kind, members in _members(owner).items()
        for index, member in enumerate(members)
        if id(member) in wanted
    }


def _member(owner: Any, kind: str, index: int, expected: str) -> Any:
    if [type(one).__name__ for one in _members(owner)[kind][index : index + 1]] != [expected]:
        raise ValueError(f"Keras has not rebuilt the {expected} of {owner.name} where it was")
    return _members(owner)[kind][index]


def entangled(objects: Sequence[Any]) -> tuple[Any, Any] | None:
    """Two that have a layer in common, though neither is part of the other."""
    inside, owners = references(objects), dict[int, Any]()
    for one in (one for one in objects if id(one) not in inside):
        for member in (member for members in _members(one).values() for member in members):
            is_input = type(member).__name__ == "InputLayer"
            if not is_input and (other := owners.setdefault(id(member), one)) is not one:
                return other, one
    return None


# tf.function, which cannot be pickled once it has been called


def is_traced(value: object) -> bool:
    return type(value).__name__ == "Function" and type(value).__module__.startswith("tensorflow.")


def reduce_traced(value: Any) -> Call:
    options = {name: getattr(value, f"_{name}") for name in ("autograph", "jit_compile", "reduce_retracing")}
    return _trace, (sys.modules["tensorflow"], value.python_function, value.input_signature, options)


def _trace(tensorflow: Any, function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
    return tensorflow.function(function, input_signature=signature, **options)


# The process's settings


def settings() -> list[Call]:
    """The calls that give a worker what this process has set, as a direct call of the function would find it."""
    if not (keras := sys.modules.get("keras")):
        return []
    config = keras.config
    registered = {name: one for name, one in keras.saving.get_custom_objects().items() if one.__module__ == "__main__"}
    return [
        (config.set_floatx, (config.floatx(),)),
        (config.set_epsilon, (config.epsilon(),)),
        (config.set_image_data_format, (config.image_data_format(),)),
        (config.set_dtype_policy, (config.dtype_policy().name,)),
        (_register, (registered,)),
    ]


def seeds() -> list[Call]:
    """Only if TensorFlow has been given one. Otherwise each launch would repeat the last, as it draws nothing here."""
    context = sys.modules.get("tensorflow.python.eager.context")
    if "keras" not in sys.modules or not context or (seed := context.global_seed()) is None:
        return []
    of_keras = sys.modules["keras.src.backend.common.global_state"].get_global_attribute("global_random_seed")
    return [(_seed, (seed, of_keras == seed, random.getstate(), sys.modules["numpy"].random.get_state()))]


def _register(objects: dict[str, Any]) -> None:
    sys.modules["keras"].saving.get_custom_objects().update(objects)


def _seed(seed: int, is_of_keras: bool, of_python: Any, of_numpy: Any) -> None:
    (sys.modules["keras"].utils.set_random_seed if is_of_keras else sys.modules["tensorflow"].random.set_seed)(seed)
    random.setstate(of_python)
    sys.modules["numpy"].random.set_state(of_numpy)
