"""How far this worker has come and what it is doing. Nothing else counts steps, or knows whether a stop must wait."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tflaunch.wire import reports
from tflaunch.worker.core.clock import clock
from tflaunch.worker.core.start_clock import StartClock
from tflaunch.worker.core.values import numbers

LOOP_PATIENCE = 2.0, 3  # seconds and steps


class Progress:
    def __init__(self) -> None:
        self._step = self._ticks = self._meetings = self._exchanges = 0
        self._phase: reports.Phase = "script"
        self._plan: reports.Plan = {}
        self._logs: Any = None
        self._waiting: tuple[str | None, float] | None = None
        self._stepped_at: float | None = None
        self._step_time: float | None = None
        self._gap: float | None = None  # between two steps, whatever filled it
        self._has_prepared = False  # since the last step: traced, checked, restored or waited for a checkpoint
        self._wait_time: float | None = None
        self._entered_at = 0.0
        self._pace = 0, 0.0, 0.0  # rows, seconds, and those of them spent in exchanges
        self._unsaved: set[object] = set()  # the loops that have steps to save
        self._has_tracked_loop = False
        self._start = StartClock()
        self.on_first_step: Callable[[dict[str, float]], None] = lambda parts: None

    # What it is doing

    def enter(self, phase: reports.Phase) -> None:
        self._phase, self._entered_at = phase, clock.now()
        self._has_prepared |= phase == "prepare"
        self._ticks += 1
        self._start.enter(phase)

    @property
    def is_in_fit(self) -> bool:
        return self._phase in ("prepare", "train", "callback")

    def spending(self, part: reports.StartPart) -> AbstractContextManager[None]:
        """Name what the time goes to, for the account of the way to the first step."""
        self._has_prepared = True
        return self._start.spending(part)

    @contextmanager
    def doing(self, phase: reports.Phase) -> Iterator[None]:
        outer = self._phase
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(outer)

    @contextmanager
    def waiting(self, on: str | None) -> Iterator[None]:
        outer = self._waiting
        self._exchanges += on in ("peers", "loop")
        self._waiting = outer if outer and outer[0] == "loop" else (on, clock.now())  # it says more than "peers"
        try:
            yield
        finally:
            self._waiting = outer

    def tick(self) -> None:
        """Give a sign of life."""
        self._ticks += 1

    # How far it has come

    @property
    def step(self) -> int:
        return self._step

    @property
    def meetings(self) -> int:
        """How often all workers have met. It is the same number on each."""
        return self._meetings

    def met(self) -> None:
        self._meetings, self._exchanges = self._meetings + 1, 0

    @property
    def exchange(self) -> list[int]:
        """The latest exchange with all workers that this one has begun. A later one compares greater."""
        return [self._meetings, self._exchanges]

    def resume_at(self, step: int) -> None:
        self._step = step

    def expect(self, plan: reports.Plan) -> None:
        self._plan = plan

    def show(self, logs: Any) -> None:
        self._logs = logs

    def stepped(self, logs: Any = None, rows: int = 0, waited: float | None = None, *, counts: bool = True) -> None:
        """Note a step. One that gives its `rows` goes into the samples per second.

        The step time runs from step to step, callbacks included, but never over any preparing.
        """
        now = clock.now()
        took = now - max(self._entered_at, self._stepped_at or 0.0)
        if self._stepped_at is not None:
            self._gap = _smoothed(self._gap, now - self._stepped_at)
            if rows or not self._has_prepared:
                self._step_time = _smoothed(self._step_time, took if self._has_prepared else now - self._stepped_at)
        self._has_prepared = False
        if rows:
            self._pace = self._pace[0] + rows, self._pace[1] + took, self._pace[2] + min(took, waited or 0.0)
        if waited is not None:
            self._wait_time = _smoothed(self._wait_time, waited)
        self._stepped_at, self._logs = now, logs or self._logs
        self._step += counts
        self._ticks += 1
        if self._start.is_running:
            self.on_first_step(self._start.stop())

    def report(self) -> reports.Progress:
        on, since = self._waiting or (None, clock.now())
        samples, training_time, in_exchanges = self._pace
        return {
            "type": "progress",
            "begun": True,
            "step": self._step,
            "ticks": self._ticks,
            "phase": self._phase,
            "waiting": on,
            "waited": clock.now() - since,
            "step_time": self._step_time and round(self._step_time, 6),
            "wait_time": self._wait_time and round(self._wait_time, 6),
            "wait_share": round(in_exchanges / training_time, 3) if in_exchanges else None,
            "samples": samples,
            "training_time": round(training_time, 6),
            "metrics": numbers(self._logs),
            **self._plan,
        }

    # Whether a stop must wait

    @property
    def has_unsaved_steps(self) -> bool:
        return bool(self._unsaved)

    def hold_stops(self, loop: object) -> None:
        """Make a stop wait for the end of a step of this loop, where all workers agree on it and save."""
        self._unsaved.add(loop)

    def release_stops(self, loop: object) -> None:
        self._unsaved.discard(loop)

    def delay_stops(self) -> None:
        """Make a stop wait a little after each step from now on. Nothing tells a tracked loop's end from a pause.

        Its last step is not saved then. A resume after that step would miss a `break`, and all that the loop assigns.
        """
        self._has_tracked_loop = True

    def expects_a_step(self) -> bool:
        patience = max(LOOP_PATIENCE[0], LOOP_PATIENCE[1] * (self._gap or 0.0))
        is_looping = self._has_tracked_loop and clock.now() - (self._stepped_at or 0.0) < patience
        return self.has_unsaved_steps or is_looping


def _smoothed(mean: float | None, value: float) -> float:
    return value if mean is None else 0.9 * mean + 0.1 * value
