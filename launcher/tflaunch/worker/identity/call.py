"""Describing one training call: its place, its settings, its starting weights and its data."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tflaunch.worker.core import collectives, seeding, sources
from tflaunch.worker.core.frames import call_site
from tflaunch.worker.core.generators import random_state
from tflaunch.worker.core.packing import Packer
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import distinct, is_variable
from tflaunch.worker.identity import place, weights
from tflaunch.worker.identity.data import Data
from tflaunch.worker.identity.description import Description, checksum, digest, is_layer, user_classes
from tflaunch.worker.identity.matching import SETTINGS, Call

_DATA = ("x", "y", "sample_weight", "validation_data")
_NOT_ARGUMENTS = (*_DATA, "verbose", "callbacks", "epochs", "initial_epoch")
_COMPILED = {
    "loss": ("loss",),
    "loss_weights": ("_compile_loss", "_user_loss_weights"),
    "metrics": ("_compile_metrics", "_user_metrics"),
    "weighted_metrics": ("_compile_metrics", "_user_weighted_metrics"),
}
# Of Keras's callbacks, those that steer training. The rest only write it down.
_STEERING = {
    "EarlyStopping": ("monitor", "patience", "baseline", "restore_best_weights", "start_from_epoch", "min_delta"),
    "ReduceLROnPlateau": ("monitor", "patience", "factor", "cooldown", "min_lr", "min_delta"),
    "LearningRateScheduler": ("schedule",),
    "SwapEMAWeights": ("swap_on_epoch",),
    "TerminateOnNaN": (),
}


@dataclass
class Subject:
    """What a call trains, and how."""

    kind: str
    objects: Mapping[str, Any]  # models, optimizers and variables, by name
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `fit`
    own_data: bool = False  # whether each worker has its own

    def variables(self) -> list[Any]:
        found: list[Any] = []
        for value in self.objects.values():
            with suppress(ValueError):  # tf-keras will not list the weights of a model that is not built
                found += value.weights if is_layer(value) else [value] if is_variable(value) else []
        return distinct({"": found})[""]

    def layers(self) -> list[Any]:
        """The layers, but for the input layer and the graph that a Sequential gains when it is built."""
        found = [layer for value in self.objects.values() if is_layer(value) for layer in value._flatten_layers()]
        graphs = {id(getattr(layer, "_functional", None)) for layer in found}
        return [layer for layer in found if id(layer) not in graphs and type(layer).__name__ != "InputLayer"]


def settings(subject: Subject) -> dict[str, Description]:
    layers = subject.layers()
    optimizers = {name: value for name, value in subject.objects.items() if hasattr(value, "apply_gradients")}
    for layer in (value for value in subject.objects.values() if is_layer(value)):
        optimizers.update({name: value for name, value in vars(layer).items() if hasattr(value, "apply_gradients")})
    own = [*layers, *optimizers.values(), *subject.variables()]
    parts = {part: Description(own) for part in sorted(SETTINGS)}
    for number, layer in enumerate(layers):
        _add_instance(parts["model"], f"layer {number}" if number else "model", layer)
    for name, optimizer in sorted(optimizers.items()):
        _add_instance(parts["optimizer"], name, optimizer)
    for name, path in _COMPILED.items():
        found = subject.objects.get("model")
        for attribute in path:
            found = getattr(found, attribute, None)
        parts["loss"].add(name, found)
    for name, value in subject.arguments.items():
        if name not in _NOT_ARGUMENTS:
            parts["arguments"].add(name, value)
    given = subject.arguments.get("callbacks")
    for callback in tf.nest.flatten(getattr(given, "callbacks", given) or []):
        _add_callback(parts["callbacks"], callback)
    return parts


def _add_instance(part: Description, key: str, value: Any) -> None:
    part.settings[key] = part.instance(key, value, False)
    if is_layer(value):
        part.add(f"{key}.trainable", value.trainable)
    if hasattr(value, "_operations"):
        part.settings[f"{key}.graph"] = _graph(value)


def _graph(model: Any) -> str:
    """How a functional model's layers are joined, with the operations and constants between them."""
    numbers = {id(operation): number for number, operation in enumerate(model._operations)}

    def source(value: Any) -> Any:
        history = getattr(value, "_keras_history", None)
        return [numbers.get(id(history[0])), history[2]] if history else value

    graph = Description(model._operations)
    nodes = [node for _, level in sorted(model._nodes_by_depth.items()) for node in level]
    for number, node in enumerate(nodes):
        given = [source(value) for value in node.arguments._flat_arguments]
        graph.add(str(number), [numbers[id(node.operation)], given])
        if not is_layer(node.operation):
            _add_instance(graph, f"operation {number}", node.operation)
    graph.add("outputs", [source(output) for output in model._outputs])
    return digest(graph.settings)


def _add_callback(part: Description, callback: Any) -> None:
    cls = type(callback)
    key = cls.__name__
    while key in part.settings:
        key = f"next {key}"
    for base in cls.__mro__:
        for name in _STEERING.get(base.__name__, ()):
            value: Any = getattr(callback, name, None)
            part.add(f"{key}.{name}", abs(value) if name == "min_delta" else value)  # Keras flips its sign
        if base.__name__ in _STEERING:
            part.settings[key] = base.__name__
    if user_classes(cls):
        part.instance(f"{key} {len(part.extras)}", callback, True)
    for name, hook in vars(callback).items():  # of a LambdaCallback
        if name.startswith("on_") and name != "on_train_end" and callable(hook):
            part.add(f"{key} {len(part.extras)}.{name}", hook, extra=True)


class _Item(Description):
    def text(self, value: str, extra: bool) -> str | None:
        return super().text(value.replace(str(run.project), "."), extra)

    def other_layer(self, layer: Any) -> str:
        return type(layer).__name__


def describe(subject: Subject, described: dict[str, Description], arrays: int | None = None) -> Call:
    """Describe a call. All workers must. `arrays` is the guard's checksum, which older checkpoints know it by."""
    where, item = place.here(), _Item()
    item.add("", where.items)
    variables, layers = subject.variables(), subject.layers()
    # Where a layer is frozen, Keras lists its weights as not trainable, and keeps this list as it was.
    trained = {id(weight) for layer in layers for weight in getattr(layer, "_trainable_variables", variables)}
    parts, has_drawn = weights.describe(variables, trained | set(map(id, subject.objects.values())))
    described["model"].settings["shapes"] = digest([list(variable.shape) for variable in variables])
    parts.update({name: digest(part.settings) for name, part in described.items()})
    parts["extras"] = digest([part.extras for part in described.values()])
    packer = Packer()
    states = packer.value({name: state for name, state in random_state().items() if "." not in name})
    parts["generators"] = digest([states, list(map(checksum, packer.arrays))])
    return {
        "kind": subject.kind,
        "site": call_site(),
        "code": sources.digest(),
        "world": run.world,
        "lines": where.lines,
        "item": digest([item.settings, item.extras]),
        "in_loop": where.in_loop,
        "is_certain": where.is_certain,
        "initial_epoch": operator.index(subject.arguments.get("initial_epoch", 0)),
        "epochs": operator.index(subject.arguments.get("epochs", 0)),
        "data": arrays,
        "has_drawn": has_drawn,
        "parts": {**parts, **_data(subject, [*layers, *variables])},
    }


def _data(subject: Subject, own: list[Any]) -> dict[str, Any]:
    """Digests of the data and its seeds. The chief's stand for all, unless each has its own."""
    found = None
    if run.is_chief or subject.own_data:
        data = Data([subject.arguments.get(name) for name in _DATA], own)
        found = {"data": data.digest, "unseen": data.is_unseen, "seeds": digest([seeding.given(), data.seeds])}
    answers = collectives.share(found)
    return {**answers[0], "data": digest([answer["data"] for answer in answers if answer])}
