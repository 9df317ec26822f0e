"""Describing a model in its checkpoints, for `tflaunch export`.

Keras's own walk says where each layer's values go in its files. Those values are in the checkpoint anyway, so a blueprint
only points at them. The walk, the config and the vocabularies are kept from one checkpoint to the next, while no layer
changes. Only the chief does this, so nothing here may start a collective, and nothing may keep a checkpoint from being made.
"""

import io
import json
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.store.blueprints import CONFIG, METADATA, Blueprint, Group
from tflaunch.worker.checkpoint.constructors import SCALARS, fit_config, is_of_keras, true_arguments
from tflaunch.worker.core import strategy
from tflaunch.worker.core.packing import Packer, Variables
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.variables import Groups, backing, is_variable
from tflaunch.worker.files.board import inside

_PACKAGES = {"keras": "visited_saveables", "tf_keras": "visited_trackables"}  # and the last argument of each one's walk
# Attributes that Keras's loops set on a model as they go.
_OF_LOOPS = {"_eval_epoch_iterator", "stop_evaluating", "stop_predicting", "stop_training", "_initial_epoch"}
_OF_LOOPS |= {"train_function", "test_function", "predict_function", "history"}
_MAX_REASON = 240
_ON_READ = tf.VariableSynchronization.ON_READ


class _Walk(set[int]):
    """Keras's set of the objects that it has visited, with the place of each in the file."""

    def __init__(self) -> None:
        self.places: dict[int, tuple[str, Any]] = {}


def note_visit(original: Any, saveable: Any, *args: Any, **kwargs: Any) -> Any:
    for walk in (value for value in kwargs.values() if isinstance(value, _Walk)):
        walk.places.setdefault(id(saveable), (kwargs["inner_path"], saveable))
    return original(saveable, *args, **kwargs)


@dataclass
class _Outline:
    """All of a model's files but the values."""

    places: list[tuple[str, Any]]
    looks: list[Any] = field(default_factory=list)
    archive: Any = None
    obstacle: str = ""
    custom: list[str] = field(default_factory=list)
    has_lambda: bool = False


@dataclass
class _OneOff:
    seconds: float = 0.0


_one_off = per_run(_OneOff)


def take_one_off_cost() -> float:
    """The seconds that have gone into work that the next checkpoint will not repeat."""
    seconds, _one_off().seconds = _one_off().seconds, 0.0
    return seconds


class Blueprints:
    """Those of one training call."""

    def __init__(self) -> None:
        self._outlines: dict[str, _Outline] = {}

    def pack(self, objects: Mapping[str, Any], groups: Groups, saved: Variables, packer: Packer) -> dict[str, Any]:
        """For the models among `objects`. `saved` says where the packer has the variables of `groups`."""
        pairs = (pair for name, group in groups.items() for pair in zip(group, saved[name], strict=True))
        indices = {id(backing(variable)): index for variable, (_, index) in pairs}
        found = ((key, model, _package_of(model)) for key, model in objects.items())
        return {key: self._pack(key, model, package, indices, packer) for key, model, package in found if package}

    def _pack(self, key: str, model: Any, package: str, indices: dict[int, int], packer: Packer) -> Blueprint:
        made = Blueprint(
            name=model.name, package=package, groups=[], archive=None, obstacle="", custom=[], has_lambda=False
        )
        try:
            outline = self._outline(key, model, package)
            stores = [(path, one, _own_values(one)) for path, one in outline.places]
            made["groups"] = [
                Group(
                    path=path,
                    name=name if isinstance(name := getattr(one, "name", None), str) else None,
                    values={str(label): _index(value, indices, packer) for label, value in store.items()},
                )
                for path, one, store in stores
            ]
        except Exception as error:
            return {**made, "obstacle": _reason(error)}
        made["archive"] = None if outline.archive is None else packer.add(outline.archive)
        return {**made, "obstacle": outline.obstacle, "custom": outline.custom, "has_lambda": outline.has_lambda}

    def _outline(self, key: str, model: Any, package: str) -> _Outline:
        known, began = self._outlines.get(key), time.monotonic()
        if known and known.looks == _looks(model):
            return known
        with _unnoticed(package):
            self._outlines[key] = outline = _draw(model, package)
        outline.looks = _looks(model)
        _one_off().seconds += 0 if known else time.monotonic() - began
        return outline


def _package_of(value: Any) -> str | None:
    loaded = (package for package in _PACKAGES if package in sys.modules)
    return next((package for package in loaded if isinstance(value, sys.modules[package].Model)), None)


def _saving(package: str) -> Any:
    return sys.modules[f"{package}.src.saving.saving_lib"]


def _looks(model: Any) -> list[Any]:
    """Changes when a callback sets an attribute of a layer, such as its rate, `trainable` or its vocabulary."""
    return [
        [
            value if isinstance(value, SCALARS) else id(value)
            for key, value in vars(layer).items()
            if key not in _OF_LOOPS
        ]
        for layer in model._flatten_layers()
    ]


@contextmanager
def _unnoticed(package: str) -> Iterator[None]:
    """Leave the script's output, its files and the names of its later layers as they would have been."""
    with ExitStack() as stack:
        stack.enter_context(inside.set(True))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if package == "keras":  # its first walk makes a layer, a metric and an optimizer, to see their attributes
            stack.enter_context(strategy.suspended())
            state = sys.modules["keras.src.backend.common.global_state"]
            counts = state.get_global_attribute("object_name_uids")
            stack.callback(state.set_global_attribute, "object_name_uids", counts)
            state.set_global_attribute("object_name_uids", None)
        else:
            switch = vars(_saving(package)._SAVING_V3_ENABLED)
            stack.callback(switch.update, value=switch.get("value", False))
            switch["value"] = True
        yield


def _draw(model: Any, package: str) -> _Outline:
    walk = _Walk()
    _saving(package)._save_state(model, None, None, inner_path="", **{_PACKAGES[package]: walk})
    every = list(walk.places.values())
    if not every:
        raise ValueError("Keras's walk over its layers could not be followed")
    outline = _Outline([(path, one) for path, one in every if hasattr(one, "save_own_variables")])
    try:
        with _saving(package).ObjectSharingScope(), true_arguments(one for _, one in every):
            config = json.loads(json.dumps(_saving(package).serialize_keras_object(model)))
        own_classes = {type(one).__name__: type(one) for _, one in every if not is_of_keras(type(one).__module__)}
        for entry in _entries(config):
            outline.has_lambda |= entry["class_name"] == "__lambda__"
            if "module" in entry and not is_of_keras(entry["module"]):
                name = entry["config"] if entry["class_name"] == "function" else entry["class_name"]
                outline.custom = sorted({*outline.custom, str(name)})
                if name in own_classes:
                    fit_config(own_classes[name], entry["config"])
        outline.archive = np.frombuffer(_archive(config, package, every), np.uint8)
    except Exception as error:
        outline.obstacle = _reason(error)
    return outline


def _entries(tree: Any) -> Iterator[dict[str, Any]]:
    """The serialised objects in a config."""
    if isinstance(tree, dict) and isinstance(tree.get("class_name"), str) and "config" in tree:
        yield tree
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _entries(part)


def _archive(config: dict[str, Any], package: str, places: list[tuple[str, Any]]) -> bytes:
    metadata = {"keras_version": sys.modules[package].__version__, "date_saved": time.strftime("%Y-%m-%d@%H:%M:%S")}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(METADATA, json.dumps(metadata))
        archive.writestr(CONFIG, json.dumps(config))
        for path, one in (place for place in places if hasattr(place[1], "save_assets")):
            with tempfile.TemporaryDirectory(dir=run.scratch) as folder:
                one.save_assets(folder)
                for file in (file for file in sorted(Path(folder).rglob("*")) if file.is_file()):
                    archive.writestr(str(Path("assets", path, file.relative_to(folder))), file.read_bytes())
    return data.getvalue()


def _own_values(saveable: Any) -> dict[str, Any]:
    """What it would put in the file. Two of Keras's methods would copy each variable, or read it from all workers."""
    method, store = saveable.save_own_variables, dict[str, Any]()
    owner = method.__qualname__.partition(".")[0] if is_of_keras(method.__module__) else None
    if owner and owner.endswith("Optimizer"):
        return {str(number): variable for number, variable in enumerate(saveable.variables)}
    if owner == "Layer" and hasattr(saveable, "_trainable_weights"):  # of tf-keras
        own = [*saveable._trainable_weights, *saveable._non_trainable_weights]
        return {str(number): variable for number, variable in enumerate(own)}
    if not owner and any(getattr(one, "synchronization", None) == _ON_READ for one in getattr(saveable, "weights", [])):
        raise ValueError(f"{type(saveable).__name__}.save_own_variables would need all workers")
    method(store)
    return store


def _index(value: Any, indices: dict[int, int], packer: Packer) -> int:
    """A value that the checkpoint lacks is added to it, such as a kernel with its LoRA weights merged in."""
    if is_variable(value):
        if (known := indices.get(id(backing(value)))) is not None:
            return known
        value = backing(value).read_value()
    array = value if isinstance(value, tf.Tensor) else np.array(value)
    if array.dtype == tf.string if isinstance(array, tf.Tensor) else array.dtype.kind in "OU":
        raise ValueError("one of its layers saves text or objects among its weights")
    return packer.add(array)


def _reason(error: Exception) -> str:
    said = " ".join(str(error).partition("Example:")[0].split()).rstrip(".")
    return (said[:_MAX_REASON] + "..." * (len(said) > _MAX_REASON)) or type(error).__name__
