"""What went in and out of each layer in a rehearsal. Where a cut run first leaves the whole one, a layer mixes rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tflaunch.worker.core.variables import backing


class Event(NamedTuple):
    suspects: list[Any]  # the layers that were running, innermost first
    rows: list[list[float]]  # for each tensor, a number for each of its rows
    state: list[float]  # what must be the same on every worker as in one process
    slices: int = 0  # of a lookup on this worker's rows
    is_real: bool = True  # and not of the row that a worker without any takes at weight 0


class Trail:
    def __init__(self, is_real: Callable[[], bool] = lambda: True) -> None:
        self._is_real = is_real
        self.events: list[Event] = []
        self.failed_in: list[Any] = []  # the layers that were running when an error was raised
        self._running: list[Any] = []
        self._lookups: dict[int, tuple[list[Any], bool, bool]] = {}

    @contextmanager
    def within(self, layer: Any) -> Iterator[None]:
        self._running = [layer, *self._running]
        try:
            yield
        except Exception:
            self.failed_in = self.failed_in or self._running
            raise
        finally:
            self._running = self._running[1:]

    def follow(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make the innermost layer's call. Its inputs are its caller's doing."""
        layer = self._running[0]
        self._add(self._running[1:], (args, kwargs))
        outputs = call(*args, **kwargs)
        kept = [*layer._losses, *(backing(variable).read_value() for variable in layer._non_trainable_variables)]
        self._add(self._running, outputs, kept)
        return outputs

    def note(self, outputs: Any) -> None:
        self._add(self._running, outputs)

    def _add(self, suspects: list[Any], tensors: Any, kept: Any = ()) -> None:
        state = [sum(rows) for rows in _rows(kept)]
        self.events.append(Event(suspects, _rows(tensors), state, is_real=self._is_real()))

    def note_lookup(self, turn: int, *, is_cut: bool) -> None:
        self._lookups[turn] = self._running, is_cut, self._is_real()

    def note_slices(self, counts: dict[int, int]) -> None:
        """The slices that each lookup in a table has given, by its turn."""
        for turn, count in counts.items():
            suspects, is_cut, is_real = self._lookups.get(turn, ([], False, True))
            self.events.append(Event(suspects, [], [], count if is_cut else -count, is_real))


def _rows(structure: Any) -> list[list[float]]:
    found = []
    for leaf in keras.tree.flatten(structure):
        if isinstance(leaf, tf.__internal__.EagerTensor) and (leaf.dtype.is_floating or leaf.dtype.is_integer):
            values = np.atleast_1d(np.nan_to_num(leaf.numpy().astype(np.float64), posinf=0, neginf=0))
            # Never negative, so that sums do not cancel, and not linear, so that a sum over rows shows.
            found.append(np.sqrt(np.abs(values) + 0.5 * values).sum(axis=tuple(range(1, values.ndim))).tolist())
    return found
