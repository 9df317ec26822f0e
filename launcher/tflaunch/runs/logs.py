"""Choosing workers' logs, and copying them as they grow."""

import time
from pathlib import Path
from typing import BinaryIO, Protocol

from tflaunch.errors import DamagedFile, UsageError
from tflaunch.runs import following
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths

BLOCK = 2**20
HEADING = "==> attempt {}, rank {} <=="

Logs = dict[tuple[int, int], Path]  # by attempt and rank


class Copier(Protocol):
    def copy(self, logs: Logs, *, to_end: bool) -> None: ...


def copy(paths: RunPaths, rank: int | None, attempt: int | None, copier: Copier, *, follow: bool) -> None:
    follower = following.RunFollower(paths)
    while True:
        try:
            ended = follower.poll()[0].ended
        except DamagedFile:  # the logs are then all that tells how the run went
            ended = not runs.is_supervised(paths)
        found = paths.worker_logs()
        wanted = {key: path for key, path in found.items() if attempt in (None, key[0]) and rank in (None, key[1])}
        if found and not wanted and (ended or not follow):
            known = "attempts 0 to {} and ranks 0 to {}".format(*map(max, zip(*found, strict=True)))
            raise UsageError(f"there is no such log. {paths.root.name} has {known}.")
        copier.copy(wanted, to_end=ended or not follow)
        if ended or not follow:
            return
        time.sleep(0.1)


class Verbatim:
    """Copies what is new in the logs, byte for byte."""

    def __init__(self, out: BinaryIO, *, headings: bool) -> None:
        self._out, self._headings, self._is_line_open = out, headings, False
        self._offsets: dict[Path, int] = {}
        self._showing: tuple[int, int] | None = None

    def copy(self, logs: Logs, *, to_end: bool) -> None:
        out = self._out
        for key, path in logs.items():
            with open(path, "rb") as file:
                end = path.stat().st_size
                file.seek(self._offsets.get(path, 0))
                while file.tell() < end and (data := file.read(BLOCK)):
                    if self._showing != key and self._headings:
                        out.write(b"\n" * self._is_line_open + HEADING.format(*key).encode() + b"\n")
                    self._showing, self._is_line_open = key, not data.endswith(b"\n")
                    out.write(data)
                self._offsets[path] = file.tell()
        out.flush()
