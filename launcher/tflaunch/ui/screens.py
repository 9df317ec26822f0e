"""The two ways to show a run as it goes: plain lines, or a display below scrolling lines."""

import math
import time
from collections.abc import Callable

from rich.text import Text

from tflaunch.store.summary import Summary
from tflaunch.text import printable
from tflaunch.ui import describe
from tflaunch.ui.live import display_lines
from tflaunch.ui.printer import Printer

PREFIX = "tflaunch: "
PROGRESS_INTERVAL = 10.0
FRAME_INTERVAL = 0.25

Display = Callable[[int, int], list[Text]]  # from the terminal's width and height


class Screen:
    """Plain lines."""

    def __init__(self, printer: Printer) -> None:
        self._printer = printer
        self._drawn_at, self._back_at, self._step = -math.inf, -math.inf, 0

    def say(self, message: str, style: str = "") -> None:
        lines = printable(message).rstrip("\n").split("\n")
        self._write(self._printer.styled(Text.assemble((PREFIX, "dim"), (line, style)) for line in lines))

    def output(self, lines: list[str]) -> None:
        if lines:
            self._write("\n".join(lines) + "\n")

    def update(self, summary: Summary, latest_output: str) -> None:
        if summary.state == "running" and summary.step != self._step and self._due(PROGRESS_INTERVAL):
            self._step = summary.step
            self.say(", ".join([*describe.progress(summary), *describe.metrics(summary)]))

    def close(self, lines: list[Text]) -> None:
        self.say("\n".join(line.plain for line in lines))

    def show(self, display: Display) -> None:
        """Only a terminal has a display."""

    def flush(self) -> None:
        """Write the lines that wait for the next frame."""

    def clear(self) -> None:
        """Take the display away."""

    def stay_away(self, seconds: float) -> None:
        """Show no display and no progress for a while. Lines are still written."""
        self._back_at = time.monotonic() + seconds

    def _write(self, text: str) -> None:
        self._printer.write(text)

    def _due(self, interval: float) -> bool:
        now = time.monotonic()
        due = now - self._drawn_at >= interval and now >= self._back_at
        if due:
            self._drawn_at = now
        return due


class LiveScreen(Screen):
    """In place of `rich.live`, which redraws for every line and must write again to give the cursor back."""

    def __init__(self, printer: Printer) -> None:
        super().__init__(printer)
        self._waiting: list[str] = []
        self._shown: list[Text] = []

    def update(self, summary: Summary, latest_output: str) -> None:
        self.show(lambda width, height: display_lines(summary, latest_output, width, height, time.time()))

    def show(self, display: Display) -> None:
        if self._due(FRAME_INTERVAL):
            self._draw(display(*self._printer.size()))
        elif self._waiting and time.monotonic() < self._back_at:
            self.clear()

    def flush(self) -> None:
        self._draw(self._shown)

    def clear(self) -> None:
        self._draw([])

    def close(self, lines: list[Text]) -> None:
        self._draw([Text(), *lines] if self._shown or self._waiting else lines)

    def _write(self, text: str) -> None:
        self._waiting.append(text)

    def _draw(self, lines: list[Text]) -> None:
        # The cursor's own line is cleared too: the terminal echoes ^C there.
        erase = "\r\x1b[2K" + "\x1b[A\x1b[2K" * len(self._shown)
        self._printer.write(erase + "".join(self._waiting) + self._printer.styled(lines))
        self._waiting, self._shown = [], lines
