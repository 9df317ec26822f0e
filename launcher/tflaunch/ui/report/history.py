"""The fold of a journal that keeps how a run went, where `Summary` keeps how it stands."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch.store.summary import ENDED
from tflaunch.ui.report.best import BestEpochs
from tflaunch.ui.report.load import Load
from tflaunch.ui.report.series import Series
from tflaunch.wire.events import Event, Failure
from tflaunch.wire.reports import Epoch, Notice

MAX_METRICS = 48
MAX_MARKS = 120


@dataclass
class Span:
    """One attempt on the timeline."""

    number: int
    workers: int
    start: float
    end: float
    outcome: str = ""  # empty while it lasts
    stepping_since: float | None = None
    first_step: int = 0
    last_step: int = 0
    known_step: int = 0  # by other news than the samples of progress, which miss an attempt's last moment
    training_time: float = 0.0

    @property
    def steps(self) -> str:
        last = max(self.last_step, self.known_step)
        return f"{self.first_step:,} to {last:,}" if last > self.first_step else "none"


@dataclass
class History:
    """Times are seconds under a supervisor, so the pause before a `restart` takes up no room."""

    clock: float = 0.0
    was_reset: bool = False
    attempts: list[Span] = field(default_factory=list)
    failures: list[tuple[float, Failure]] = field(default_factory=list)
    checkpoints: list[tuple[float, int]] = field(default_factory=list)  # thinned
    checkpoint_count: int = 0
    notices: dict[str, None] = field(default_factory=dict)
    by_epoch: dict[str, Series] = field(default_factory=dict)  # epochs count over all calls of `fit`
    by_step: dict[str, Series] = field(default_factory=dict)
    has_more_metrics: bool = False
    fit_starts: dict[int, tuple[int, int]] = field(default_factory=dict)  # the epochs and steps before each
    best: BestEpochs = field(default_factory=BestEpochs)
    load: Load = field(default_factory=Load)
    _updated: float | None = None
    _mark_stride: int = 1
    _epoch: tuple[int, int] = (0, 0)  # the latest, and the step at which it ended
    _epoch_shifts: dict[int, int] = field(default_factory=dict)

    def apply(self, event: Event) -> None:
        if self._updated is not None and event["type"] != "supervisor":
            self.clock += max(0.0, event["time"] - self._updated)
        self._updated = event["time"]
        if self.attempts and not self.attempts[-1].outcome:
            self.attempts[-1].end = self.clock
        match event["type"]:
            case "supervisor":
                self._end_attempt("supervisor lost")
            case "attempt":
                self._end_attempt("resized")
                self.attempts.append(Span(event["attempt"], len(event["hosts"]), self.clock, self.clock))
                self.load.begin(event["hosts"])
            case "state" if event["state"] in ENDED:
                self._end_attempt(event["state"])
            case "failure" if event.keys() >= {"attempt", "kind", "message", "detail"}:  # or it is damaged
                self.failures.append((self.clock, event))
                self._end_attempt("failed")
            case "again":
                self._end_attempt("begun again")
                if event["void_fit"] is not None:
                    self._forget_epochs(event["void_fit"])
            case "notice" if not _is_passing(event):
                self.notices[event["message"]] = None
            case "resumed":
                self.attempts[-1].last_step = event["step"]
                if self.attempts[-1].stepping_since is None:
                    self.attempts[-1].first_step = event["step"]
            case "checkpoint":
                self._note_checkpoint(event["step"])
                if event.get("attempt") == (attempt := self.attempts[-1]).number:
                    attempt.known_step = max(attempt.known_step, event["step"])
            case "first_step" if event["attempt"] == (attempt := self.attempts[-1]).number:
                attempt.known_step = max(attempt.known_step, attempt.first_step + 1)
            case "progress":
                self.attempts[-1].training_time = event.get("training_time") or self.attempts[-1].training_time
                self.load.note(self.clock, event["workers"])
                if self._reach(event.get("step", 0)):
                    self._plot(self.by_step, event["step"], event.get("metrics", {}))
            case "epoch" if event["fit"] >= 0:  # or it is inside another's callback
                self._note_epoch(event)

    @property
    def training_time(self) -> float:
        return min(self.clock, sum(attempt.training_time for attempt in self.attempts))

    @property
    def startup_time(self) -> float:
        """All that is not between an attempt's first step and its end."""
        stepping = sum(one.end - one.stepping_since for one in self.attempts if one.stepping_since is not None)
        return max(0.0, self.clock - max(stepping, self.training_time))

    def _end_attempt(self, outcome: str) -> None:
        if self.attempts and not self.attempts[-1].outcome:
            self.attempts[-1].outcome = outcome

    def _note_checkpoint(self, step: int) -> None:
        if self.checkpoint_count % self._mark_stride == 0:
            self.checkpoints.append((self.clock, step))
        self.checkpoint_count += 1
        if len(self.checkpoints) > MAX_MARKS:
            self.checkpoints, self._mark_stride = self.checkpoints[::2], self._mark_stride * 2

    def _note_epoch(self, event: Epoch) -> None:
        fit = event["fit"]
        self._reach(event["step"])
        if fit not in self.fit_starts:
            self.fit_starts[fit], self._epoch_shifts[fit] = self._epoch, self._epoch[0] + 1 - event["epoch"]
            if len(self.fit_starts) == 1:  # the first keeps its `initial_epoch`
                self._epoch_shifts[fit] = 0
        while next(reversed(self.fit_starts)) > fit:
            self.fit_starts.popitem()
        self._epoch = self._epoch_shifts[fit] + event["epoch"], event["step"]
        self._plot(self.by_epoch, self._epoch[0], event["metrics"])
        self.best.note(fit, event["epoch"], self._epoch[0], event["metrics"])

    def _forget_epochs(self, void_fit: int) -> None:
        """The call begins again under a new number, and its epochs take the place of these."""
        while self.fit_starts and next(reversed(self.fit_starts)) >= void_fit:
            _, self._epoch = self.fit_starts.popitem()
        for series in self.by_epoch.values():
            series.rewind(self._epoch[0] + 1)
        self.best.rewind(self._epoch[0] + 1)

    def _reach(self, step: int) -> bool:
        """Whether the step is new to this attempt."""
        attempt = self.attempts[-1]
        if step <= attempt.last_step:
            return False
        if attempt.stepping_since is None:
            attempt.stepping_since = self.clock
        attempt.last_step = step
        return True

    def _plot(self, curves: dict[str, Series], x: int, metrics: dict[str, float | None]) -> None:
        for series in curves.values() if metrics else ():
            series.rewind(x)
        for name, value in metrics.items():
            if name not in curves and len(curves) >= MAX_METRICS:
                self.has_more_metrics = True
            else:
                (curves.get(name) or curves.setdefault(name, Series())).add(x, value)


def _is_passing(notice: Notice) -> bool:
    """Short of a warning, the supervisor and the agents only say what they are doing. A worker speaks of the training."""
    return notice.get("level") == "info" and "rank" not in notice


def read_history(journal: Path) -> History:
    """Line by line, as the journal of a long run may not fit in memory. A torn or damaged line is passed over."""
    history = History()
    with open(journal, "rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                event = json.loads(line)
                if event["type"] == "supervisor" and event.get("fresh"):
                    history = History(was_reset=True)
                history.apply(event)
    return history
