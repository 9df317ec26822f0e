"""Reading a file for the supervisor while the script may be changing it."""

import glob
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from tflaunch.agent import usage
from tflaunch.store import transfer
from tflaunch.wire.messages import FileChunk

_CLOCK_TICK = 0.05  # seconds, by which a file's time may lag


def stamp(found: os.stat_result) -> list[int]:
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


class Writers:
    """Knows which files the workers and their children have open for writing, where there is a /proc."""

    def __init__(self, pids: list[int]) -> None:
        self._pids, self._looked_at, self._open = pids, 0.0, set[tuple[int, int]]()

    def is_unfinished(self, path: Path, found: os.stat_result) -> bool:
        """The start of a log is of use, and that of a model or an array is not."""
        if found.st_ctime >= self._looked_at - _CLOCK_TICK:
            self._look()
        if (found.st_dev, found.st_ino) not in self._open or ".tfevents." in path.name:
            return False
        with open(path, "rb") as file:
            head = file.read(2**13)
        return not head or b"\0" in head or "\ufffd" in head.decode(errors="replace")[:-1]

    def _look(self) -> None:
        self._looked_at, self._open = time.time(), set()
        for pid in (one for worker in self._pids for one in (worker, *usage.descendants(worker))):
            for link in glob.glob(f"/proc/{pid}/fd/*"):
                with suppress(OSError):
                    if os.lstat(link).st_mode & stat.S_IWUSR:
                        found = os.stat(link)
                        self._open.add((found.st_dev, found.st_ino))


def steady_chunks(file: IO[bytes], found: os.stat_result, name: str) -> Iterator[FileChunk | None]:
    """The file as it was `found`. If it has changed other than by growing, the last chunk is withheld.

    None stands for work that gave nothing to send.
    """
    offsets, sent, again = range(0, found.st_size or 1, transfer.CHUNK), hashlib.sha256(), hashlib.sha256()

    def read(offset: int) -> bytes:
        return os.pread(file.fileno(), min(transfer.CHUNK, found.st_size - offset), offset)

    chunk = FileChunk(name=name, offset=0, data="", last=False, mode=found.st_mode & 0o777)
    for offset in offsets:
        sent.update(data := read(offset))
        if len(data) < min(transfer.CHUNK, found.st_size - offset):
            return
        yield {**chunk, "offset": offset, "data": transfer.pack(data)}
    if stamp(os.fstat(file.fileno())) != stamp(found):
        for offset in offsets:
            again.update(read(offset))
            yield None
        if again.digest() != sent.digest():
            return
    yield {**chunk, "offset": found.st_size, "last": True}
