"""Turning variables and plain Python values into a JSON tree and a list of arrays, and back. No pickles."""

import base64
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.core.generators import generator_state, is_generator
from tflaunch.worker.core.variables import Groups, as_array, backing, name_of

COPY_BELOW = 2**20  # bytes. Larger arrays are taken to be replaced, never changed in place.

Packed = Any  # a JSON tree
Variables = dict[str, list[tuple[str, int]]]  # for each group, each variable's name and the index of its array

_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (list, int, float, dict, set)}


class NotPlain(Exception):
    """A value that cannot be packed."""


@dataclass
class GeneratorState:
    """What a packed generator is unpacked as."""

    state: Any


class Packer:
    """Packs values, and collects the arrays that they refer to by index."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []  # NumPy arrays, or tensors that TensorFlow copies only if the variable changes

    def add(self, array: Any) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def variables(self, groups: Groups) -> Variables:
        return {
            name: [(name_of(v), self.add(backing(v).read_value())) for v in group] for name, group in groups.items()
        }

    def value(self, value: Any) -> Packed:
        kind = type(value).__name__
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject or value.dtype.names:
                raise NotPlain
            array = np.array(value) if value.nbytes < COPY_BELOW else value
            return {"array" if isinstance(value, np.ndarray) else "scalar": self.add(array)}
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
            return {"tensor": self.add(value)}
        if is_generator(value):
            return {"generator": self.value(generator_state(value))}
        raise NotPlain


def unpack(tree: Packed, arrays: Sequence[Any]) -> Any:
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
    views = [np.asarray(as_array(array), order="C") for array in arrays]
    layout = [[one.dtype.str if one.dtype.kind in "biufcSUMm" else one.dtype.name, list(one.shape)] for one in views]
    return layout, [view.reshape(-1).view(np.uint8) for view in views]


def from_bytes(layout: list[Any], data: bytes) -> list[Any]:
    arrays, offset = [], 0
    for dtype, shape in layout:
        arrays.append(np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape))
        offset += arrays[-1].nbytes
    return arrays
