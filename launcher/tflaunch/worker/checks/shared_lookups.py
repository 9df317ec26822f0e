"""Finding the lookups that the whole batch shares: those that give no more slices when every row is there twice."""

from contextlib import suppress
from typing import Any

from tflaunch.worker.checks.rehearsal import rehearse
from tflaunch.worker.core import collectives
from tflaunch.worker.core.variables import backing
from tflaunch.worker.step import batches
from tflaunch.worker.step.cut import Rehearsal
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.step import Step


def find(step: Step, batch: Batch, *, rewind: bool) -> list[Any]:
    """The `lookups` of the step's plan. All workers must call."""
    found: list[Any] = []
    for size in dict.fromkeys(min(batch.rows, size) for size in (2, 4, -(-batch.rows // 2))):
        with suppress(Exception):  # the step may need more rows
            rows, once, twice = batch.part(0, size), Rehearsal(same_noise=True), Rehearsal(same_noise=True)
            rehearse(step, rows, None, once, rewind=rewind)
            if once.slices:
                rehearse(step, batches.end_to_end([rows, rows]), None, twice, rewind=rewind)
            found = _shared(step.model, once, twice)
            break
    return collectives.share(found)[0]


def _shared(model: Any, once: Rehearsal, twice: Rehearsal) -> list[Any]:
    found = []
    for number, weight in enumerate(model.weights):
        gradients = zip(*(record.slices.get(id(backing(weight)), []) for record in (once, twice)), strict=True)
        kinds = [[0 < few == many for few, many in zip(*pair, strict=True)] for pair in gradients]
        if any(map(any, kinds)):
            found.append([number, kinds])
    return found
