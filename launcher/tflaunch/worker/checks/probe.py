"""The worker's side of `tflaunch verify`: record each step, and end the script early."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.checks.rehearsal import rehearse
from tflaunch.worker.core import collectives
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import backing, distinct, name_of
from tflaunch.worker.step.cut import Cut, Rehearsal
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.step import Step

SAMPLE = 2**16  # values of each variable


@contextmanager
def recording(step: Step, batch: Batch) -> Iterator[None]:
    """Around a training step."""
    steps, nudge = run.settings.training.probe or (0, 0)
    number = run.progress.step + 1
    if nudge:  # as another order of summation would
        generator = np.random.default_rng([number, nudge])
        for variable in map(backing, step.model.trainable_variables):
            factor = 1 + nudge * 2**-23 * generator.choice([-1, 1], variable.shape)
            variable.assign(variable * tf.cast(factor, variable.dtype))
    if number == 1 and not batch.counts:
        with suppress(Exception), collectives.lockstep():  # a step that cannot run eagerly is judged by its weights
            cut = Cut.of_step(batch.leaves, step.plan) if run.world > 1 else None
            _record("gradients", list(rehearse(step, batch, cut, Rehearsal(), rewind=False).gradients.values()))
    yield
    weights = [(name_of(variable), variable) for variable in distinct({"": step.model.weights})[""]]
    _record(f"step-{number}", weights, rows=sum(batch.counts or [batch.rows]))
    if number >= steps:
        collectives.meet("the last step to verify")
        run.reporter.finish()
        os._exit(0)


def _sample(value: Any) -> Any:
    flat = np.asarray(value).reshape(-1)
    return flat[:: (flat.size // SAMPLE) | 1].astype(np.float64)


def _record(name: str, arrays: list[tuple[str, Any]], **facts: Any) -> None:
    if run.is_chief:
        with open(run.paths.root / f"{name}.npz", "wb") as file:
            np.savez(file, *(_sample(value) for _, value in arrays), names=[name for name, _ in arrays], **facts)
