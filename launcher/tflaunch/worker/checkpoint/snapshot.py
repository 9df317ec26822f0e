"""Turning variables and plain Python values into a JSON tree and a list of arrays, and back. No pickles."""

from __future__ import annotations

import base64
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.core.runtime import run

COPY_BELOW = 2**20  # bytes. Larger arrays are taken to be replaced, never changed in place.
Groups = Mapping[str, list[Any]]

_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (list, int, float, dict, set)}


class NotPlain(Exception):
    pass


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or isinstance(getattr(value, "_value", None), tf.Variable)


def backing(variable: Any) -> Any:
    """This worker's own tf.Variable. Reading a distributed one can start a collective."""
    variable = variable if isinstance(variable, tf.Variable) else variable._value
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


def name_of(variable: Any) -> str:
    return str(backing(variable).name if isinstance(variable, tf.Variable) else variable.path)


def distinct(groups: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    """Each variable once, in the first group that has it."""
    first: dict[int, tuple[str, Any]] = {}
    for group, members in groups.items():
        for variable in members:
            if backing(variable).dtype != tf.string:
                first.setdefault(id(backing(variable)), (group, variable))
    return {group: [variable for owner, variable in first.values() if owner == group] for group in groups}


class Packer:
    def __init__(self) -> None:
        self.arrays: list[Any] = []  # NumPy arrays, or tensors that TensorFlow copies only if the variable changes

    def _add(self, array: Any) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def variables(self, groups: Groups) -> dict[str, list[Any]]:
        return {
            group: [[name_of(v), self._add(backing(v).read_value())] for v in members]
            for group, members in groups.items()
        }

    def value(self, value: Any) -> Any:
        kind = type(value).__name__
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject or value.dtype.names:
                raise NotPlain
            array = np.array(value) if value.nbytes < COPY_BELOW else value
            return {"array" if isinstance(value, np.ndarray) else "scalar": self._add(array)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [self.value(item) for item in value]
        if type(value) in _SEQUENCES.values():
            return {kind: [self.value(item) for item in value]}
        if type(value) in _MAPPINGS.values():
            return {kind: [[self.value(key), self.value(item)] for key, item in value.items()]}
        if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            return {kind: [value.default_factory.__name__, self.value(dict(value))]}  # type: ignore[union-attr]
        if type(value) is deque:
            return {kind: [self.value(list(value)), value.maxlen]}
        if type(value) is bytes:
            return {kind: base64.b64encode(value).decode()}
        if isinstance(value, tf.__internal__.EagerTensor) and value.dtype != tf.string:
            return {"tensor": self._add(value)}
        if is_generator(value):
            return {"generator": self.value(generator_state(value))}
        raise NotPlain


def unpack(tree: Any, arrays: list[Any]) -> Any:
    if isinstance(tree, list):
        return [unpack(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unpack(content, arrays))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({unpack(key, arrays): unpack(item, arrays) for key, item in content})
    return {
        "array": lambda: np.array(arrays[content]),
        "scalar": lambda: arrays[content][()],
        "tensor": lambda: tf.constant(arrays[content]),
        "defaultdict": lambda: defaultdict(_FACTORIES[content[0]], unpack(content[1], arrays)),
        "deque": lambda: deque(unpack(content[0], arrays), content[1]),
        "bytes": lambda: base64.b64decode(content),
        "generator": lambda: GeneratorState(unpack(content, arrays)),
    }[kind]()


def to_bytes(arrays: list[Any]) -> tuple[list[Any], list[Any]]:
    """The layout of some arrays, and their bytes without a copy."""
    views = [np.asarray(array._numpy() if hasattr(array, "_numpy") else array, order="C") for array in arrays]
    layout = [
        [view.dtype.str if view.dtype.kind in "biufcSUMm" else view.dtype.name, list(view.shape)] for view in views
    ]
    return layout, [view.reshape(-1).view(np.uint8) for view in views]


def from_bytes(layout: list[Any], data: bytes) -> list[Any]:
    arrays, offset = [], 0
    for dtype, shape in layout:
        arrays.append(np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape))
        offset += arrays[-1].nbytes
    return arrays


def misfit(saved: list[Any], variables: list[Any], arrays: list[Any]) -> str | None:
    """How a group of variables differs from what a checkpoint holds for it."""
    for (name, index), variable in zip(saved, variables, strict=False):
        have, held = backing(variable), arrays[index]
        if not have.shape.is_compatible_with(held.shape) or have.dtype.as_numpy_dtype != held.dtype:
            return (
                f"{name_of(variable)} is {have.dtype.name} {tuple(have.shape)}, "
                f"but the checkpoint holds {name} as {held.dtype} {held.shape}"
            )
    if len(variables) > len(saved):
        return f"{name_of(variables[len(saved)])} is not in the checkpoint"
    return f"the checkpoint's {saved[len(variables)][0]} is no longer there" if len(saved) > len(variables) else None


def assign(saved: Mapping[str, list[Any]], groups: Groups, arrays: list[Any], optional: tuple[str, ...] = ()) -> None:
    for group, variables in groups.items():
        if problem := misfit(saved.get(group, []), variables, arrays):
            if group not in optional:
                run.refuse(
                    f"the checkpoint no longer fits the model: {problem}. "
                    "Undo the change, or start over with `tflaunch restart --fresh`"
                )
            run.notice(f"the {group} have changed since the checkpoint, so they start anew: {problem}")
            continue
        for (_, index), variable in zip(saved.get(group, []), variables, strict=True):
            backing(variable).assign(arrays[index], read_value=False)


# Random generators


class GeneratorState:
    def __init__(self, state: Any) -> None:
        self.state = state


def is_generator(value: Any) -> bool:
    return type(value) is random.Random or isinstance(value, np.random.Generator | np.random.RandomState)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.array(words, np.uint32), gauss
    return (
        generator.bit_generator.state
        if isinstance(generator, np.random.Generator)
        else generator.get_state(legacy=False)
    )


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def generators() -> dict[str, Any]:
    """The global ones, TensorFlow's source of op seeds, and those at the top level of the script."""
    from tensorflow.python.eager import context

    found = {
        "random": random._inst,
        "numpy": np.random.mtrand._rand,
        "tensorflow": getattr(context.context(), "_rng", None),
    }
    found.update({f"script.{name}": value for name, value in list(vars(sys.modules["__main__"]).items())})
    return {name: value for name, value in found.items() if is_generator(value)}


def random_state() -> dict[str, Any]:
    return {name: generator_state(generator) for name, generator in generators().items()}


def set_random_state(states: dict[str, Any]) -> None:
    for name, generator in generators().items():
        if name in states:
            set_generator_state(generator, states[name])
