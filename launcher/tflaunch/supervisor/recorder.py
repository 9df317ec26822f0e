"""Copying what workers report into the journal, at a rate that does not grow with the speed of training."""

from __future__ import annotations

from collections.abc import Iterable

from tflaunch import text
from tflaunch.store.journal import JournalWriter
from tflaunch.wire.protocol import Message

PROGRESS_INTERVAL = 0.25
_OF_EACH = ("rank", "step", "step_time", "wait_time", "wait_share", "cpu", "memory")
_OF_CHIEF = ("step", "total_steps", "epoch", "epochs", "samples", "training_time", "metrics")


class Recorder:
    def __init__(self, journal: JournalWriter, secrets: Iterable[str]) -> None:
        self.journal = journal
        self._secrets = list(secrets)
        self._said: set[str] = set()
        self._rows: dict[int, Message] = {}
        self._chief: Message = {}
        self._begun: set[int] = set()
        self._due = 0.0

    def record(self, type: str, fields: Message) -> None:
        if type == "notice":
            if fields["message"] in self._said:
                return
            self._said.add(fields["message"])
        if type == "attempt":
            self._rows, self._chief, self._begun = {}, {}, set()
        elif type in ("failure", "state", "worker", "epoch", "checkpoint"):
            self.flush()
        masked = {key: text.mask(value, self._secrets) for key, value in fields.items() if key in ("message", "detail")}
        self.journal.write(type, **{**fields, **masked})

    def note_progress(self, row: Message) -> None:
        rank, summary = row["rank"], self.journal.summary
        self._rows[rank] = {key: row[key] for key in _OF_EACH if key in row}
        if rank == 0 and row.get("step"):
            self._chief = {key: row[key] for key in _OF_CHIEF if key in row}
        if row["begun"] and rank not in self._begun:
            self._begun.add(rank)
            if summary.workers[rank].state == "starting":
                self.record("worker", {"rank": rank, "state": "running"})
            if len(self._begun) == len(summary.workers) and summary.state in ("starting", "recovering"):
                self.record("state", {"state": "running"})

    def tick(self, now: float) -> None:
        if now >= self._due:
            # A line has a row per worker, so a large run writes them less often, and so does a long one.
            self._due = now + PROGRESS_INTERVAL * max(1, len(self._rows) / 8) * min(4, 1 + now / 300)
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self.journal.write("progress", workers=list(self._rows.values()), **self._chief)
            self._rows, self._chief = {}, {}
        else:
            self.journal.flush()
