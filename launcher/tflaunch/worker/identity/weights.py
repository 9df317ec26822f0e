"""Where a call's starting weights come from: an initializer, the script, or an earlier attempt at this very call."""

from __future__ import annotations

import os
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tensorflow as tf

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.variables import backing
from tflaunch.worker.identity.description import checksum, digest

_SAMPLE = 1024  # values of a variable
_MARKED = 8  # variables

_open: Callable[[], weakref.WeakSet[Trail]] = per_run(weakref.WeakSet)


def note_first_value(original: Any, self: Any, value: Any) -> None:
    original(self, value)
    if tf.executing_eagerly() and callable(value):
        self._tflaunch_drawn = _sample(self)


def _sample(variable: Any) -> int:
    flat = backing(variable).read_value()._numpy().reshape(-1)
    return zlib.crc32(flat[:: flat.size // _SAMPLE | 1].tobytes())


def describe(variables: list[Any], trained: set[int]) -> tuple[dict[str, str], bool]:
    """Digests of all values, and of those that are not as their initializer drew them. And whether any may be."""
    values = [checksum(backing(variable).read_value()) for variable in variables]
    drawn = [getattr(variable, "_tflaunch_drawn", None) == _sample(variable) for variable in variables]
    given = [(id(v) in trained, value) for v, value, fresh in zip(variables, values, drawn, strict=True) if not fresh]
    parts = {
        "start": digest(values),
        "weights": digest([value for is_trained, value in given if is_trained]),
        "state": digest([value for is_trained, value in given if not is_trained]),
    }
    # Only Keras 3's variables are watched as they are made.
    return parts, not variables or any(drawn) or any(isinstance(variable, tf.Variable) for variable in variables)


def mark(variables: list[Any]) -> str:
    """A digest of some weights that is quick to take, and different after each step."""
    floats = [variable for variable in variables if backing(variable).dtype.is_floating]
    return digest([_sample(variable) for variable in floats[:: -(len(floats) // _MARKED | 1)]])


class Trail:
    """The weights that a call has had wherever the script could save them.

    A script that loads its own last weights before `fit` is then seen to continue this call, and not to begin another.
    Each worker keeps the trail on its host, because each host has its own copy of the script's files.
    """

    def __init__(self, call: str, start: str, variables: Any) -> None:
        """`variables()` gives those of the call, which may be built later."""
        self._call, self._variables, self._marks = call, variables, {start}
        _open().add(self)

    def note(self) -> None:
        if (found := mark(self._variables())) not in self._marks:
            self._marks.add(found)
            with suppress(OSError):
                os.write(_trail_file(), f"{found} {self._call}\n".encode())

    def close(self) -> None:
        _open().discard(self)


def note_save() -> None:
    """Mark every open trail, as the script saves a model, perhaps in mid-epoch or with averages swapped in."""
    for trail in list(_open()):
        trail.note()


@per_run
def _trail_file() -> int:
    path = run.paths.internal / f"trail-{run.attempt}-{run.rank}"
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


@per_run
def trails() -> dict[str, list[str]]:
    """For each mark of an earlier attempt, the calls that left it."""
    found = defaultdict(list)
    for path in run.paths.internal.glob("trail-*"):
        if not path.name.startswith(f"trail-{run.attempt}-"):
            with suppress(OSError):
                for left, _, call in (line.partition(" ") for line in path.read_text(errors="replace").splitlines()):
                    found[left].append(call)
    return dict(found)
