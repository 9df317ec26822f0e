"""Copying workers' logs to standard output."""

import sys

from rich.text import Text

from tflaunch.runs.logs import BLOCK, HEADING, Logs, Verbatim, copy
from tflaunch.store.paths import RunPaths
from tflaunch.store.rows import PATIENCE
from tflaunch.store.tail import CHUNK, Tail
from tflaunch.ui.live import bar_lines
from tflaunch.ui.printer import Printer
from tflaunch.ui.screens import LiveScreen, Screen


def print_logs(paths: RunPaths, rank: int | None, attempt: int | None, *, follow: bool) -> None:
    headings = None in (rank, attempt)
    copier = _ToTerminal(headings=headings) if sys.stdout.isatty() else Verbatim(sys.stdout.buffer, headings=headings)
    copy(paths, rank, attempt, copier, follow=follow)


class _ToTerminal:
    """Finished lines scroll, and bars are redrawn below them."""

    def __init__(self, *, headings: bool) -> None:
        printer = Printer()
        self._screen, self._headings = LiveScreen(printer) if printer.terminal else Screen(printer), headings
        self._tails: dict[tuple[int, int], Tail] = {}
        self._showing: tuple[int, int] | None = None

    def copy(self, logs: Logs, *, to_end: bool) -> None:
        for key, path in logs.items():
            tail = self._tails[key] = self._tails.get(key) or Tail(path, PATIENCE, width=BLOCK)
            for _ in range(tail.backlog() // CHUNK + 1):
                self._print(key, tail.read())
            if (to_end or key[0] < max(logs)[0]) and (rest := tail.take_partial()):
                self._print(key, rest.split("\n"))
        self._screen.clear() if to_end else self._screen.show(self._bars)

    def _print(self, key: tuple[int, int], lines: list[str]) -> None:
        if lines:
            self._screen.output([HEADING.format(*key)] * (self._headings and self._showing != key) + lines)
            self._screen.flush()
            self._showing = key

    def _bars(self, width: int, height: int) -> list[Text]:
        latest = "\n".join(filter(None, (tail.partial for tail in self._tails.values())))
        lines = bar_lines(latest, max(1, height // 2)) if latest else []
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines
