"""One pod's output, split into events and log files, with each line taken once however often it is fetched."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path

from tflaunch.backends.kubernetes import events
from tflaunch.backends.kubernetes.submission import Submission
from tflaunch.store.paths import RunPaths
from tflaunch.wire.events import Event

MAX_LINE = 2**22
_STAMP = re.compile(rb"([0-9-]{10}T[0-9:]{8})(?:\.([0-9]{1,9}))?(Z|[+-][0-9:]{5}) ")


@dataclass
class Cursor:
    """How far a pod has been read. The kubelet rotates logs, so a count of lines or bytes would not do."""

    pod: str
    rank: int
    place: list[int] = field(default_factory=lambda: [0, 0])  # the last line's time in ns, and how many had that time
    attempt: int | None = None
    size: int = 0  # of the log file
    echo_due: bool = False
    complete: bool = False
    loss_told: bool = False


OnEvent = Callable[[Event, Cursor], None]


@lru_cache(maxsize=16)
def _seconds(clock: bytes, zone: bytes) -> int:
    return int(datetime.fromisoformat((clock + zone.replace(b"Z", b"+00:00")).decode()).timestamp())


def log_path(paths: RunPaths, cursor: Cursor) -> Path:
    if cursor.attempt is None:
        return paths.logs / f"pod-{cursor.pod}.log"
    return paths.worker_log(cursor.attempt, cursor.rank)


class PodOutput:
    """Takes the bytes of one `kubectl logs --timestamps`."""

    def __init__(
        self, paths: RunPaths, launch: Submission, cursor: Cursor, on_event: OnEvent, save: Callable[[], None]
    ) -> None:
        self.cursor = cursor
        self._paths, self._launch, self._on_event, self._save = paths, launch, on_event, save
        self._partial, self._unwritten = bytearray(), bytearray()
        self._replayed: int | None = 0  # lines with the cursor's own time. None once past it.

    @property
    def since(self) -> list[str]:
        seconds = self.cursor.place[0] // 10**9
        return [f"--since-time={datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"] if seconds else []

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            self._take(bytes(self._partial + line)[:MAX_LINE] + b"\n")
            self._partial.clear()
        self._partial += rest[: MAX_LINE - len(self._partial)]
        self._write()

    def finish(self) -> None:
        """Only once the pod has ended is a line without an end known to be whole."""
        self._take(bytes(self._partial))
        self._write()

    def _take(self, line: bytes) -> None:
        # A line without a time is the kubelet's own, such as that the log is gone.
        if not (stamp := _STAMP.match(line)):
            return
        if not self._advance(_seconds(stamp[1], stamp[3]) * 10**9 + int((stamp[2] or b"").ljust(9, b"0"))):
            return
        line = line[stamp.end() :]
        if (event := events.parse(line)) is None:
            if self.cursor.echo_due and line.startswith(b"tflaunch: "):  # the view would show it twice
                self.cursor.echo_due = False
            else:
                self._unwritten += line
            return
        self._write()
        if event["type"] != "log":
            self.cursor.echo_due |= events.is_echoed(event)
            self._on_event(event, self.cursor)
            return
        self.cursor.attempt, self.cursor.size = event["attempt"] + self._launch.first_attempt, 0
        with suppress(OSError):
            self.cursor.size = log_path(self._paths, self.cursor).stat().st_size
        self._save()

    def _advance(self, time: int) -> bool:
        """Whether the line is new. A fetch starts at a whole second, so its first lines are not."""
        latest, count = self.cursor.place
        if self._replayed is not None:
            self._replayed += time == latest
            if time < latest or (time == latest and self._replayed <= count):
                return False
            self._replayed = None
        if time >= latest:  # standard error has its own clock reading, so its lines can be a little early
            self.cursor.place = [time, count + 1 if time == latest else 1]
        return True

    def _write(self) -> None:
        """At the cursor and not at the end, so that what a killed watcher wrote last is only written over."""
        if not self._unwritten:
            return
        path = log_path(self._paths, self.cursor)
        with suppress(OSError):  # a full disk costs output, and not the watch
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                self.cursor.size += os.pwrite(file.fileno(), self._unwritten, self.cursor.size)
        self._unwritten.clear()
