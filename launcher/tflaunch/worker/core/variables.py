"""Handling the variables of Keras and of TensorFlow alike, without starting a collective."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

Groups = Mapping[str, list[Any]]


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or isinstance(getattr(value, "_value", None), tf.Variable)


def backing(variable: Any) -> Any:
    """This worker's own tf.Variable. Reading a distributed one can start a collective."""
    variable = variable if isinstance(variable, tf.Variable) else variable._value
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


def as_array(value: Any) -> Any:
    """Of a tensor too, whose values are not copied."""
    return np.asarray(value._numpy() if hasattr(value, "_numpy") else value)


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


def in_order_made(variables: Iterable[Any]) -> list[Any]:
    """The same order on every worker, as a function's own is not. A variable's id ends in a count of those before it."""
    return sorted(variables, key=lambda variable: int(backing(variable)._unique_id.rpartition("_")[2]))


def localize(variables: Iterable[Any]) -> None:
    """Make distributed Keras variables ordinary ones."""
    for variable in variables:
        if isinstance(getattr(variable, "_value", None), tf.distribute.DistributedValues):
            # The component holds its container weakly, and optimizers still ask for it.
            variable._tflaunch_container, variable._value = variable._value, backing(variable)
