"""Running a few rows whole and cut, and comparing all that the step leaves.

Some mathematics cannot be cut by rows, and the workers would then agree on a wrong model or on wrong logs. It is done
again later, since a term that is zero at the start hides its fault.
"""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from tflaunch.worker.checks.comparison import CannotRun, Comparer, Fault
from tflaunch.worker.checks.rehearsal import Observation, rehearse
from tflaunch.worker.core import collectives
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import backing
from tflaunch.worker.step import batches
from tflaunch.worker.step.cut import Cut, Rehearsal
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.step import Step

AT_STEPS = (0, 32, 1024)

_FATAL = {
    "added_losses": "the loss that {} adds is not a mean over rows (a sum or a variance over the batch, for example)",
    "gradients": (
        "the gradient of {} from the workers' parts is not the gradient from the whole batch. The loss or a layer "
        "compares or sums rows (a contrastive loss, a batch statistic or a custom train_step, for example)"
    ),
    "changes": "the step sets {} from the rows that it sees, so each worker would set it differently",
}
_SUBJECTS = {
    "added_losses": "the loss that {} adds",
    "gradients": "the gradient of {}",
    "changes": "the update of {}",
    "logs": "the metric {}",
}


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


def find_shared_lookups(step: Step, batch: Batch, *, rewind: bool) -> None:
    """Note in the plan which lookups are shared: those that give no more slices when every row is there twice."""
    found: list[Any] = []
    for size in dict.fromkeys(min(batch.rows, size) for size in (2, 4, -(-batch.rows // 2))):
        with suppress(Exception):  # the step may need more rows
            rows, once, twice = batch.part(0, size), Rehearsal(same_noise=True), Rehearsal(same_noise=True)
            rehearse(step, rows, None, once, rewind=rewind)
            if once.slices:
                rehearse(step, batches.end_to_end([rows, rows]), None, twice, rewind=rewind)
            found = _shared(step.model, once, twice)
            break
    step.plan.lookups = collectives.share(found)[0]


def _shared(model: Any, once: Rehearsal, twice: Rehearsal) -> list[Any]:
    found = []
    for number, weight in enumerate(model.weights):
        gradients = zip(*(record.slices.get(id(backing(weight)), []) for record in (once, twice)), strict=True)
        kinds = [[0 < few == many for few, many in zip(*pair, strict=True)] for pair in gradients]
        if any(map(any, kinds)):
            found.append([number, kinds])
    return found


def check(step: Step, batch: Batch, *, rewind: bool, is_first: bool) -> bool:
    """Settle the step's plan, or refuse the model. False if the batch has too few rows to tell."""
    rows = collectives.share(batch.rows)[0]
    if rows < 2:
        return False
    fault = None
    with ExitStack() as unbuild:
        search = _Search(Comparer(step, unbuild, same_batch=not batch.counts, rewind=rewind), is_first)
        # The first size is uneven on purpose. The others are for steps that need pairs of rows, or a whole batch.
        for size in dict.fromkeys(min(rows, size) for size in (2 * run.world + 1, 4 * run.world, rows)):
            try:
                fault = search.among(batch, rows, size)
                break
            except CannotRun as problem:
                raised = f"the step raises {problem} when it is run eagerly"
        else:
            if step.trains:
                run.notice(f"the gradient check is off: {raised}")
            else:
                step.plan.give_up_cutting(f"test_step cannot be checked: {raised} on a part of a batch", trains=False)
    if fault and fault.is_fatal:
        run.refuse(
            f"this model cannot be trained exactly on {run.world} workers: {_FATAL[fault.table].format(fault.name)}. "
            "Make it a mean over rows, or use --workers 1. To train all the same, with each worker's rows as a batch "
            "of their own, add --no-gradient-check"
        )
    if fault:
        subject = _SUBJECTS[fault.table].format(fault.name)
        step.plan.give_up_cutting(f"{subject} depends on how the batch is cut", trains=step.trains)
    return True


class _Search:
    def __init__(self, comparer: Comparer, is_first: bool) -> None:
        self.comparer, self.step, self.is_first = comparer, comparer.step, is_first
        self.has_zero = False  # whether the last sample left a log of a custom step at zero

    def among(self, batch: Batch, rows: int, size: int) -> Fault | None:
        """The fault that shows on two sets of `size` rows. On one alone, rounding can flip a ReLU."""
        faults: list[Fault] = []
        for start in sorted({0, rows - size}):
            if not (fault := self._find(batches.from_chief(batch, start, size))):
                break
            faults.append(fault)
        else:
            return min(faults, key=lambda fault: fault.is_fatal)
        # A count, as of errors, can be zero on a few rows however it is cut. Training has room for one worker's rows.
        more = -(-rows // run.world) if self.step.trains else rows
        if not any(collectives.share(self.has_zero)):
            return None
        if not faults and more > size:
            with suppress(CannotRun):
                faults = list(filter(None, [self._find(batches.from_chief(batch, 0, more))]))
        return next((fault for fault in faults if fault.table == "logs"), None)

    def _find(self, batch: Batch) -> Fault | None:
        step, compare = self.step, self.comparer.compare
        whole = self._outcome(batch)
        self.has_zero = not step.is_stock and not all(value.any() for _, value in whole.logs.values())
        if step.trains and step.plan.lookups is None:
            step.plan.lookups = []
            if any(collectives.share(bool(whole.record.slices))):
                find_shared_lookups(step, batch, rewind=self.comparer.rewind)
        if not step.trains and not step.is_stock:  # an error in the cut run would leave the other workers waiting
            own = Cut.evenly(batch.rows, replace(step.plan, uncut=False))
            self.comparer.whole(batch.part(own.start, own.size), updates=False)
        fault = compare(batch, whole, replace(step.plan, uncut=False))
        if not fault or self._agrees_in_blocks(batch, whole, fatal=False):
            return None
        if not step.trains:
            return fault
        # An update can blow up rounding errors, so a refusal never rests on one.
        whole, plan = self.comparer.whole(batch, updates=False), replace(step.plan, uncut=False)
        fatal = compare(batch, whole, plan, fatal=True)
        if not fatal or self._agrees_in_blocks(batch, whole, fatal=True):
            return fault
        if not whole.record.draws:
            return fatal
        fault = compare(batch, self.comparer.whole(batch, updates=False, same_noise=True), plan, fatal=True)
        fault = fault or compare(batch, self._outcome(batch, same_noise=True), plan)
        if not fault:
            run.notice(
                "the model's random draws do not follow the rows of the batch, "
                "so the result is only statistically equal to that of one process"
            )
        return fault

    def _outcome(self, batch: Batch, *, same_noise: bool = False) -> Observation:
        with suppress(CannotRun):  # it may be only the optimizer that cannot run eagerly
            return self.comparer.whole(batch, updates=True, same_noise=same_noise)
        return self.comparer.whole(batch, updates=False, same_noise=same_noise)

    def _agrees_in_blocks(self, batch: Batch, whole: Observation, *, fatal: bool) -> bool:
        """Whether the cut is right with random values in another order. If so, the plan takes that over."""
        plan = replace(self.step.plan, in_blocks=True, uncut=False)
        if not self.is_first or not whole.record.draws or self.comparer.compare(batch, whole, plan, fatal=fatal):
            return False
        self.step.plan.in_blocks = True
        return True
