"""Running some rows whole and cut, and telling a real difference from rounding."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.worker.checks.rehearsal import Observation, rehearse
from tflaunch.worker.checks.undoing import undone
from tflaunch.worker.core import collectives
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import backing
from tflaunch.worker.step.cut import Cut, CutPlan, Rehearsal
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.step import Step

TOLERANCE = 1e-4
# Of a weight's update. Adam magnifies the rounding of small gradients. Its own state does not, and has the tight bound.
UPDATE_TOLERANCE = 1e-2
FLOOR_FACTOR = 10
NUDGES = (1, 4, 16)  # units in the last place. What rounding does to a small variable varies much from try to try.
_FLOAT32 = 2**-23
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7}

_BEFORE_UPDATE = ("added_losses", "gradients", "changes")


@dataclass(frozen=True)
class Fault:
    table: str  # of an `Observation`
    name: str
    is_fatal: bool = False


class CannotRun(Exception):
    pass


class Comparer:
    """Compares rehearsals of a step. All workers make the same calls, and get the same answers."""

    def __init__(self, step: Step, unbuild: ExitStack, *, same_batch: bool, rewind: bool) -> None:
        self.step, self.unbuild, self.same_batch, self.rewind = step, unbuild, same_batch, rewind
        dtypes = {layer.compute_dtype for layer in step.model._flatten_layers()}
        self.epsilon = max(_EPSILON.get(dtype, _FLOAT32) for dtype in dtypes)
        self.may_overflow = "float16" in dtypes
        if tf.config.get_visible_devices("GPU") and tf.config.experimental.tensor_float_32_execution_enabled():
            self.epsilon = max(self.epsilon, _EPSILON["float16"])
        self.tolerance = max(TOLERANCE, 4 * self.epsilon)

    def whole(self, batch: Batch, *, updates: bool, same_noise: bool = False) -> Observation:
        seen, problem = None, None
        try:
            seen = self._alone(batch, Rehearsal(same_noise, unbuild=self.unbuild if updates else None))
        except Exception as error:
            problem = type(error).__name__
        if (problem := next(filter(None, collectives.share(problem)), None)) or not seen:
            raise CannotRun(problem)
        return seen

    def compare(self, batch: Batch, whole: Observation, plan: CutPlan, *, fatal: bool = False) -> Fault | None:
        """The first real difference between `whole` and a cut run. With `fatal`, only before the update."""
        cut, like = Cut.evenly(batch.rows, plan, same_batch=self.same_batch), whole.record
        with run.progress.waiting("peers"):
            record = Rehearsal(like.same_noise, like.draws, unbuild=like.unbuild)
            parts = rehearse(self.step, batch, cut, record, rewind=self.rewind)
        if not run.settings.training.sync_batchnorm and cut.notes.local_state:
            run.notice("--local-batchnorm: the gradient check cannot run")
            return None
        # A loss scale skips an update that overflows, and a part can overflow where the whole does not.
        if like.unbuild and any(collectives.share(whole.overflows or parts.overflows)):
            return self.compare(batch, self.whole(batch, updates=False, same_noise=like.same_noise), plan)
        tables = _BEFORE_UPDATE if fatal else (*_BEFORE_UPDATE, "logs")
        gaps = {(name, key): gap for name in tables for key, gap in self._gaps(name, whole, parts, fatal).items()}
        for number, nudge in enumerate(NUDGES[:1] if fatal else NUDGES):
            if gaps:
                floor = self._nudged(batch, like, max(self.epsilon, nudge * _FLOAT32), seed=number)
                gaps = {at: gap for at, gap in gaps.items() if gap > FLOOR_FACTOR * _distance(whole, floor, *at)}
        found = next(([table, getattr(whole, table)[key][0]] for table, key in gaps), None)
        found = next(filter(None, collectives.share(found)), None)
        return Fault(found[0], found[1], fatal) if found else None

    def _alone(self, batch: Batch, record: Rehearsal) -> Observation:
        return rehearse(self.step, batch, None, record, rewind=self.rewind)

    def _gaps(self, table: str, whole: Observation, parts: Observation, fatal: bool) -> dict[Any, float]:
        norms = {key: float(np.linalg.norm(value)) for key, (_, value) in getattr(whole, table).items()}
        # A gradient that should be zero, as for a bias before BatchNormalization, is all rounding.
        base = 0.01 * max(norms.values(), default=0.0) if table == "gradients" else 1e-6
        # A change is held against its own size, since one update is small beside a weight.
        share = self.tolerance if fatal else 4 * _FLOAT32
        gaps = {key: _distance(whole, parts, table, key) for key in norms}
        if table == "gradients" and self.may_overflow and parts.overflows:
            gaps = {key: gap for key, gap in gaps.items() if np.isfinite(gap)}
        tolerances = dict.fromkeys(whole.record.trained, max(self.tolerance, UPDATE_TOLERANCE))
        return {
            key: gap
            for key, gap in gaps.items()
            if gap > tolerances.get(key, self.tolerance) * (norms[key] + base) + share * whole.sizes.get(key, 0.0)
        }

    def _nudged(self, batch: Batch, like: Rehearsal, size: float, seed: int) -> Observation:
        """The whole batch again, with weights moved by a rounding error. What that changes proves nothing."""
        generator = np.random.default_rng(seed)
        with undone():
            for variable in map(backing, self.step.model.trainable_variables):
                signs = tf.cast(generator.integers(0, 2, variable.shape, np.int8) * 2 - 1, variable.dtype)
                variable.assign(variable * (1 + size * signs))
            return self._alone(batch, Rehearsal(like.same_noise, unbuild=like.unbuild))


def _distance(first: Observation, second: Observation, table: str, key: Any) -> float:
    expected = getattr(first, table)[key][1]
    unchanged = np.zeros_like(expected) if key in first.sizes else None
    found = getattr(second, table).get(key, ("", unchanged))[1]
    if found is None or found.shape != expected.shape:
        return float("inf")
    if table == "logs" and np.isfinite(expected).all() and not (np.isfinite(found).all() or second.overflows):
        return float("inf")
    with np.errstate(all="ignore"):  # float16 may overflow until the loss scale has come down. NaN then passes.
        return float(np.linalg.norm(expected - found))
