"""Some mathematics cannot be cut by rows, and the workers would then agree on a wrong model.

So a few rows are run twice, whole and cut, and the results compared. It is done again later, since a term that is zero
at the start hides its fault.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker import collectives, snapshot
from tflaunch.worker.exact.cut import Cut, DrawPlan, Rehearsal
from tflaunch.worker.exact.feed import Batch
from tflaunch.worker.exact.rehearsal import Observation, rehearse, undone
from tflaunch.worker.exact.step import Step
from tflaunch.worker.runtime import run

AT_STEPS = (0, 32, 1024)
TOLERANCE = 1e-4
FLOOR_FACTOR = 10
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7}

_FAULTS = {
    "added_losses": "the loss that {} adds is not a mean over rows (a sum or a variance over the batch, for example)",
    "gradients": (
        "the gradient of {} from the workers' parts is not the gradient from the whole batch. The loss or a layer "
        "compares or sums rows (a contrastive loss, a batch statistic or a custom train_step, for example)"
    ),
    "changes": "the step sets {} from the rows that it sees, so each worker would set it differently",
}


class _CannotRun(Exception):
    pass


def is_wanted() -> bool:
    if run.world > 1 and not run.settings.training.gradient_check:
        run.notice("--no-gradient-check: nothing checks that this model can be cut by rows")
    return run.world > 1 and run.settings.training.gradient_check


def build(step: Step, batch: Batch, *, rewind: bool) -> None:
    """Make a model's variables without a trace, which must wait for what the check learns."""
    with suppress(Exception):  # the real step will raise it, if it is not due to the few rows
        rehearse(step, batch.part(0, min(batch.rows, 2)), None, Rehearsal(), rewind=rewind)
        return
    step.prepare(batch)


def check(step: Step, batch: Batch, *, rewind: bool) -> None:
    checker = _Checker(step, same_batch=not batch.counts, rewind=rewind)
    # The first size is uneven on purpose. The others are for steps that need pairs of rows, or a whole batch.
    rows = collectives.share(batch.rows)[0]
    for size in dict.fromkeys(min(rows, size) for size in (2 * run.world + 1, 4 * run.world, rows)):
        if size < 2:
            return
        # A mismatch must show on two sets of rows: on one, rounding can flip a ReLU.
        samples = _from_chief(
            [batch.part(start * run.is_chief, size if run.is_chief else 1) for start in sorted({0, rows - size})], batch
        )
        try:
            if not all(fault := checker.find_fault(sample) for sample in samples):
                return
            break
        except _CannotRun as problem:
            raised = str(problem)
    else:
        run.notice(f"the gradient check is off: the step raises {raised} when it is run eagerly")
        return
    run.refuse(
        f"this model cannot be trained exactly on {run.world} workers: {fault}. Make it a mean over rows, or use "
        "--workers 1. To train all the same, with each worker's rows as a batch of their own, add --no-gradient-check"
    )


def _from_chief(samples: list[Batch], like: Batch) -> list[Batch]:
    """The workers' own batches may differ, by design or by augmentation."""
    tensors = [tf.nest.flatten(sample.leaves, expand_composites=True) for sample in samples]
    own = (
        [[tf.io.serialize_tensor(tensor).numpy().hex() for tensor in flat] for flat in tensors]
        if run.is_chief
        else None
    )
    specs = [tf.type_spec_from_value(leaf) for leaf in like.leaves]
    specs = [
        tf.RaggedTensorSpec(None, s.dtype, s.ragged_rank, s.row_splits_dtype)
        if isinstance(s, tf.RaggedTensorSpec)
        else type(s)(None, s.dtype)
        for s in specs
    ]
    batches = []
    for flat in json.loads(collectives.broadcast(json.dumps(own).encode())):
        parsed = [
            tf.io.parse_tensor(bytes.fromhex(text), mine.dtype) for text, mine in zip(flat, tensors[0], strict=True)
        ]
        batches.append(Batch(tf.nest.pack_sequence_as(specs, parsed, expand_composites=True), like.structure))
    return batches


class _Checker:
    def __init__(self, step: Step, *, same_batch: bool, rewind: bool) -> None:
        self.step, self.same_batch, self.rewind = step, same_batch, rewind
        layers = step.model._flatten_layers()
        self.epsilon = max(_EPSILON.get(layer.compute_dtype, 2**-23) for layer in layers)
        if tf.config.get_visible_devices("GPU") and tf.config.experimental.tensor_float_32_execution_enabled():
            self.epsilon = max(self.epsilon, _EPSILON["float16"])
        self.tolerance = max(TOLERANCE, 4 * self.epsilon)

    def find_fault(self, batch: Batch) -> str | None:
        whole, plan = self._first_whole(batch), self.step.plan
        fault = self._compare(batch, whole, plan, same_noise=False)
        if not fault or not whole.draws:
            return fault
        # Random values may lie in another order in the batch, or in none that a cut can follow.
        if self.step.count == 0 and not self._compare(batch, whole, replace(plan, in_blocks=True), same_noise=False):
            plan.in_blocks = True
            return None
        fault = self._compare(batch, self._whole(batch, same_noise=True), plan, same_noise=True)
        if not fault:
            run.notice(
                "the model's random draws do not follow the rows of the batch, "
                "so the result is only statistically equal to that of one process"
            )
        return fault

    def _first_whole(self, batch: Batch) -> Observation:
        whole, problem = None, None
        try:
            whole = self._whole(batch, same_noise=False)
        except Exception as error:
            problem = type(error).__name__
        if (problem := next(filter(None, collectives.share(problem)), None)) or not whole:
            raise _CannotRun(problem)
        return whole

    def _whole(self, batch: Batch, *, same_noise: bool) -> Observation:
        return rehearse(self.step, batch, None, Rehearsal(same_noise), rewind=self.rewind)

    def _compare(self, batch: Batch, whole: Observation, plan: DrawPlan, *, same_noise: bool) -> str | None:
        cut = Cut.evenly(batch.rows, plan, same_batch=self.same_batch)
        with run.reporter.waiting("peers"):
            parts = rehearse(self.step, batch, cut, Rehearsal(same_noise, whole.draws), rewind=self.rewind)
        suspects = [(table, key, gap) for table in _FAULTS for key, gap in self._gaps(table, whole, parts).items()]
        if not run.settings.training.sync_batchnorm and "local_state" in cut.notes:
            run.notice("--local-batchnorm: the gradient check cannot run")
            suspects = []
        if suspects:
            floor = self._nudged(batch, same_noise)
            suspects = [
                (t, key, gap)
                for t, key, gap in suspects
                if gap > FLOOR_FACTOR * _distance(getattr(whole, t), getattr(floor, t), key)
            ]
        fault = next((_FAULTS[table].format(getattr(whole, table)[key][0]) for table, key, _ in suspects), None)
        fault = next(filter(None, collectives.share(fault)), None)
        if not fault and self.step.count == 0:
            for name in self._gaps("logs", whole, parts):
                run.notice(f"the metric {name} depends on how the batch is cut, so it is not that of one process")
        return fault

    def _gaps(self, table: str, whole: Observation, parts: Observation) -> dict[Any, float]:
        expected, found = getattr(whole, table), getattr(parts, table)
        norms = {key: float(np.linalg.norm(value)) for key, (_, value) in expected.items()}
        # A gradient that should be zero, as for a bias before BatchNormalization, is all rounding.
        base = 0.01 * max(norms.values(), default=0.0) if table == "gradients" else 1e-6
        gaps = {key: _distance(expected, found, key) for key in expected}
        return {key: gap for key, gap in gaps.items() if gap > self.tolerance * (norms[key] + base)}

    def _nudged(self, batch: Batch, same_noise: bool) -> Observation:
        """The whole batch again, with weights moved by a rounding error. What that changes proves nothing."""
        generator = np.random.default_rng(0)
        with undone():
            for variable in map(snapshot.backing, self.step.model.trainable_variables):
                signs = generator.integers(0, 2, variable.shape) * 2 - 1
                variable.assign(variable * tf.cast(1 + self.epsilon * signs, variable.dtype))
            return self._whole(batch, same_noise=same_noise)


def _distance(expected: dict[Any, Any], found: dict[Any, Any], key: Any) -> float:
    if key not in found or found[key][1].shape != expected[key][1].shape:
        return float("inf")
    with np.errstate(invalid="ignore"):  # float16 may overflow until the loss scale has come down. NaN then passes.
        return float(np.linalg.norm(expected[key][1] - found[key][1]))
