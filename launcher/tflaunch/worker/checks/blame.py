"""Finding the layer that mixes rows, and naming the code that keeps a step from being cut."""

from contextlib import suppress
from typing import Any

import keras
import numpy as np

from tflaunch.worker.checks.comparison import Comparer
from tflaunch.worker.core import collectives
from tflaunch.worker.core.frames import defined_at, is_from_keras
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.cut import Rehearsal
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.plan import CutPlan
from tflaunch.worker.step.step import Step
from tflaunch.worker.step.trail import Event, Trail


def suspects(comparer: Comparer, batch: Batch, plan: CutPlan) -> list[Any]:
    """The layers that were running where a cut run first leaves the whole one, innermost first. All must call."""
    whole, cut = Trail(), Trail(lambda: not (own := cuts.current()) or bool(own.count))
    draws = comparer.whole(batch, Rehearsal(trail=whole)).record.draws
    with suppress(collectives.Apart):
        comparer.cut(batch, Rehearsal(whole_draws=draws, trail=cut), plan)
    workers = collectives.share([[event[1:] for event in cut.events], len(cut.failed_in)])
    # The chief always has rows, and is the one whose trail is read.
    at = next(
        (
            number
            for number, (expected, *parts) in enumerate(zip(whole.events, *(own for own, _ in workers), strict=False))
            if not _agrees(expected, [Event([], *part) for part in parts], 10 * comparer.tolerance)
        ),
        None,
    )
    at = collectives.share(at)[0]
    if at is not None:
        return whole.events[at].suspects
    # Nothing differs up to an error. Its layers are those of the next event, which every worker has in the whole run.
    done, depth = min((len(own), -depth) for own, depth in workers)
    return whole.events[done].suspects[depth:] if depth and done < len(whole.events) else []


def _agrees(whole: Event, parts: list[Event], tolerance: float) -> bool:
    def close(found: Any, expected: Any) -> bool:
        return len(found) == len(expected) and np.linalg.norm(np.subtract(found, expected)) <= tolerance * (
            np.linalg.norm(expected) + 1e-6
        )

    def tensor_agrees(expected: list[float], own: list[list[float]]) -> bool:
        joined = [value for part in own for value in part]
        if all(close(part, expected) for part in own):
            return True
        if len(joined) == len(expected):  # rows may be laid out in blocks, once there are several for each of the batch
            return close(joined, expected) or (
                len(joined) > 2 * len(own[-1]) and close(sorted(joined), sorted(expected))
            )
        return len(expected) > 1 and len(set(map(len, own))) == 1 and close(np.sum(own, 0), expected)  # time first

    parts = [part for part in parts if part.is_real]
    if any(len(part.rows) != len(whole.rows) or not close(part.state, whole.state) for part in parts):
        return False
    if parts[0].slices > 0 and sum(part.slices for part in parts) != -whole.slices:
        return False
    return all(tensor_agrees(rows, [part.rows[n] for part in parts]) for n, rows in enumerate(whole.rows))


def name_layer(layer: Any) -> str:
    line = defined_at(getattr(layer, "function", None) or layer.call)
    return f"the layer {layer.name}" + (f" ({line})" if line else "")


def own_code(step: Step) -> str | None:
    """The script's own step or loss, if it has one."""
    given = keras.tree.flatten(getattr(step.model, "loss", None))
    losses = [part for loss in given for part in (loss, type(loss).__call__, getattr(loss, "call", None))]
    for function in (step.function, getattr(step.model, "compute_loss", None), *losses):
        if line := defined_at(function):
            return f"{getattr(function, '__qualname__', '').rpartition('<locals>.')[2]} ({line})"
    return None


def has_own_code(step: Step) -> bool:
    layers = step.model._flatten_layers()
    has_own_layer = any(not is_from_keras(layer.call) or isinstance(layer, keras.layers.Lambda) for layer in layers)
    return has_own_layer or not step.is_stock or bool(own_code(step))
