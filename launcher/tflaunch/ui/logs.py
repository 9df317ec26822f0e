"""Copying workers' logs to standard output."""

import sys
import time
from pathlib import Path

from rich.text import Text

from tflaunch.errors import DamagedFile, UsageError
from tflaunch.runs import following
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths
from tflaunch.store.rows import PATIENCE
from tflaunch.store.tail import CHUNK, Tail
from tflaunch.ui.live import bar_lines
from tflaunch.ui.printer import Printer
from tflaunch.ui.screens import LiveScreen, Screen

_BLOCK = 2**20
_HEADING = "==> attempt {}, rank {} <=="

Logs = dict[tuple[int, int], Path]  # by attempt and rank


def print_logs(paths: RunPaths, rank: int | None, attempt: int | None, *, follow: bool) -> None:
    follower = following.RunFollower(paths)
    copier = (_ToTerminal if sys.stdout.isatty() else _Verbatim)(headings=None in (rank, attempt))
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


class _Verbatim:
    def __init__(self, *, headings: bool) -> None:
        self._headings, self._is_line_open = headings, False
        self._offsets: dict[Path, int] = {}
        self._showing: tuple[int, int] | None = None

    def copy(self, logs: Logs, *, to_end: bool) -> None:
        out = sys.stdout.buffer
        for key, path in logs.items():
            with open(path, "rb") as file:
                end = path.stat().st_size
                file.seek(self._offsets.get(path, 0))
                while file.tell() < end and (data := file.read(_BLOCK)):
                    if self._showing != key and self._headings:
                        out.write(b"\n" * self._is_line_open + _HEADING.format(*key).encode() + b"\n")
                    self._showing, self._is_line_open = key, not data.endswith(b"\n")
                    out.write(data)
                self._offsets[path] = file.tell()
        out.flush()


class _ToTerminal:
    """Finished lines scroll, and bars are redrawn below them."""

    def __init__(self, *, headings: bool) -> None:
        printer = Printer()
        self._screen, self._headings = LiveScreen(printer) if printer.terminal else Screen(printer), headings
        self._tails: dict[tuple[int, int], Tail] = {}
        self._showing: tuple[int, int] | None = None

    def copy(self, logs: Logs, *, to_end: bool) -> None:
        for key, path in logs.items():
            tail = self._tails[key] = self._tails.get(key) or Tail(path, PATIENCE, width=_BLOCK)
            for _ in range(tail.backlog() // CHUNK + 1):
                self._print(key, tail.read())
            if (to_end or key[0] < max(logs)[0]) and (rest := tail.take_partial()):
                self._print(key, rest.split("\n"))
        self._screen.clear() if to_end else self._screen.show(self._bars)

    def _print(self, key: tuple[int, int], lines: list[str]) -> None:
        if lines:
            self._screen.output([_HEADING.format(*key)] * (self._headings and self._showing != key) + lines)
            self._screen.flush()
            self._showing = key

    def _bars(self, width: int, height: int) -> list[Text]:
        latest = "\n".join(filter(None, (tail.partial for tail in self._tails.values())))
        lines = bar_lines(latest, max(1, height // 2)) if latest else []
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines
