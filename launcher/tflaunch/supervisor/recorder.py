"""Copying what workers report into the journal, at a rate that does not grow with the speed of training."""

import os
from collections.abc import Iterable
from typing import Any

from tflaunch import text
from tflaunch.store.journal import JournalWriter
from tflaunch.wire.events import Event
from tflaunch.wire.reports import BeatRow, ChiefRow, WorkerRow

PROGRESS_INTERVAL = 0.25


def _part(row: BeatRow, shape: type) -> Any:
    """Those of the row's figures that a narrower TypedDict has."""
    return {key: value for key, value in row.items() if key in shape.__annotations__}


class Recorder:
    def __init__(self, journal: JournalWriter, secrets: Iterable[str]) -> None:
        self.journal = journal
        self._secrets = list(secrets)
        self._said: set[str] = set()
        self._rows: dict[int, WorkerRow] = {}
        self._chief: ChiefRow = {}
        self._begun: set[int] = set()
        self._due = 0.0
        self._saved_step = 0  # since the last start or resume

    def take_charge(self, *, fresh: bool) -> bool:
        """Record this process as the supervisor. Returns whether the last one was cut off during an attempt."""
        was_cut_off = bool(self.journal.summary.workers) and not self.journal.summary.ended
        self.append({"type": "supervisor", "pid": os.getpid(), "fresh": fresh})
        return was_cut_off

    def append(self, event: Event) -> None:
        if event["type"] == "notice":
            if event["message"] in self._said:
                return
            self._said.add(event["message"])
        if event["type"] == "attempt":
            self._rows, self._chief, self._begun = {}, {}, set()
        elif event["type"] in ("failure", "state", "worker", "epoch", "checkpoint", "again"):
            self.flush()
        masked: Any = dict(event)  # one from another machine may have these keys under any type
        for key in masked.keys() & {"message", "detail", "cause"}:
            masked[key] = text.mask(masked[key], self._secrets)
        self.journal.append(masked)
        if event["type"] in ("attempt", "resumed"):
            self._saved_step = 0
        elif event["type"] == "checkpoint" and event.get("attempt") == self.journal.summary.attempt:
            self._saved_step = event["step"]

    def note_progress(self, row: BeatRow) -> None:
        rank, summary = row["rank"], self.journal.summary
        self._rows[rank] = _part(row, WorkerRow)
        # A sample can be older than the last checkpoint, and the chief may be killed before it gives another.
        if rank == 0 and row.get("step", 0) >= max(1, self._saved_step):
            self._chief = _part(row, ChiefRow)
        if row["begun"] and rank not in self._begun:
            self._begun.add(rank)
            if summary.workers[rank].state == "starting":
                self.append({"type": "worker", "rank": rank, "state": "running"})
            if len(self._begun) == len(summary.workers) and summary.state in ("starting", "recovering"):
                self.append({"type": "state", "state": "running"})

    def tick(self, now: float) -> None:
        if now >= self._due:
            # A line has a row per worker, so a large run writes them less often, and so does a long one.
            self._due = now + PROGRESS_INTERVAL * max(1, len(self._rows) / 8) * min(4, 1 + now / 300)
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self.journal.append({"type": "progress", "workers": list(self._rows.values()), **self._chief})
            self._rows, self._chief = {}, {}
        else:
            self.journal.flush()
