"""Standard output, which is all that the system around a worker keeps of it."""

import json
import sys
from contextlib import suppress

from tflaunch import text
from tflaunch.store.paths import RunPaths
from tflaunch.store.tail import MAX_BACKLOG, Tail
from tflaunch.wire.events import EVENT_MARK, Event, Log

FIRST_REMINDER, REMINDER = 5.0, 30.0  # seconds until a worker says whom it waits for, and says it again


class Output:
    def __init__(self, paths: RunPaths, rank: int, *, events: bool) -> None:
        self._paths, self._rank, self._events = paths, rank, events
        self._log: Tail | None = None

    def begin(self, attempt: int) -> None:
        self.finish()
        self.event({"type": "log", "attempt": attempt, "rank": self._rank})
        self._log = Tail(self._paths.worker_log(attempt, self._rank))

    def copy(self) -> None:
        if self._log and self._log.backlog() > MAX_BACKLOG:
            self._write([f"tflaunch: {text.size(self._log.skip())} of output are only in {self._paths.logs}"])
        for _ in range(4):
            if self._log and self._log.backlog():
                self._write_script(self._log.read())

    def finish(self) -> None:
        while self._log and self._log.backlog():
            self.copy()
        if self._log and self._log.partial:
            self._write_script(self._log.take_partial().split("\n"))

    def say(self, message: str) -> None:
        self.copy()
        self._write([f"tflaunch: {line}" for line in text.printable(message).splitlines()])

    def event(self, event: Event | Log) -> None:
        if self._events:
            self._write([EVENT_MARK + json.dumps(event, separators=(",", ":"))])

    def _write_script(self, lines: list[str]) -> None:
        self._write([" " + line if line.startswith(EVENT_MARK.strip()) else line for line in lines])

    def _write(self, lines: list[str]) -> None:
        with suppress(OSError):  # a closed terminal must not end the training
            sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))
            sys.stdout.buffer.flush()
