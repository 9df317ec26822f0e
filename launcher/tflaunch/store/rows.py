"""The rows that a script's output would leave on a terminal."""

import re
from collections import deque

from tflaunch.text import printable

MAX_LINE = 4000  # characters
PATIENCE = 1.0  # seconds, for a reader who is shown the open rows meanwhile
MAX_ROWS = 100  # that the cursor can climb

_CONTROLS = re.compile(r"(\r|\x08+|\x1b\[\d{0,4}[A-GJK]|\x1b\[\?25[hl])")


class _Row:
    def __init__(self, given: str | None = None) -> None:
        self.text, self.given = given or "", given
        self.is_drawn = given is not None  # as a bar is, in contrast to a line that is printed once
        self.left_at = 0.0

    def __str__(self) -> str:
        return self.text.rstrip(" ") if self.is_drawn else self.text

    @property
    def is_news(self) -> bool:
        return self.given is None or str(self) not in ("", self.given.rstrip(" "))


class Rows:
    """Follows the cursor through the output, and gives each row once nothing is likely to draw on it again.

        rows = Rows(patience=1.0)
        rows.write("ready\\n\\router 1/3\\n\\rinner 1/8\\x1b[A", now)  # ["ready"]
        rows.open  # ["outer 1/3", "inner 1/8"]

    A printed line is given at once, with all above it, so nothing can erase it. A row that was drawn on is given when
    the cursor has stayed below it for `patience` seconds. If the cursor comes back to a row that was given, and
    changes it, that row is given again.
    """

    def __init__(self, patience: float, width: int = MAX_LINE) -> None:
        self._patience, self._width, self._now = patience, width, 0.0
        self._given: deque[str] = deque(maxlen=MAX_ROWS)
        self._ready: list[str] = []
        self._rows, self._row, self._column = [_Row()], 0, 0
        self._came_by = "\n"  # the cursor's last move, if nothing was written since
        self._has_arrived = False  # on its row, and has written nothing there yet
        self._reach = 0  # how many rows above the last have proved to be part of a display that is redrawn slowly
        self._is_hidden = False  # the cursor, which says that lines may be redrawn though they look printed

    @property
    def open(self) -> list[str]:
        """The rows that may still change."""
        rows = self._news(self._rows)
        while rows and not rows[-1]:
            rows.pop()
        return rows

    def write(self, text: str, now: float) -> list[str]:
        """The rows that are finished by now."""
        self._now = now
        *lines, rest = text.replace("\r\n", "\n").split("\n")
        out_of_reach = 0 if "\x1b" in text else len(lines) - MAX_ROWS
        for index, line in enumerate(lines):
            if self._is_at_rest and (line or index < out_of_reach) and len(line) <= self._width and line.isprintable():
                self._ready.append(line)
                self._given.append(line)
            else:
                self._write(line)
                self._end_line()
        self._write(rest)
        above = self._rows[: max(0, min(self._row, len(self._rows) - 1 - self._reach))]
        self._give(next((at for at, row in enumerate(above) if now - row.left_at < self._patience), len(above)))
        ready, self._ready = self._ready, []
        return ready

    @property
    def _is_at_rest(self) -> bool:
        row = self._rows[0]
        return len(self._rows) == 1 and not (row.text or row.is_drawn or self._column or self._is_hidden)

    def _write(self, text: str) -> None:
        for index, piece in enumerate(_CONTROLS.split(text)):
            if index % 2:
                self._obey(piece)
            elif piece := printable(piece):
                self._put(piece)

    def _put(self, text: str) -> None:
        row = self._rows[self._row]
        # A `print` between two updates of a bar would otherwise be mixed with what is left of the bars.
        if self._came_by == "\n" or (self._has_arrived and not self._column and row.given is None):
            row.text = ""
        elif self._came_by == "A" and self._column:
            self._column = len(row.text)
        row.is_drawn, self._has_arrived = row.is_drawn or self._came_by not in ("", "\n"), False
        start, self._column, self._came_by = self._column, self._column + len(text), ""
        if start <= self._width:
            row.text = (row.text[:start].ljust(start) + text + row.text[self._column :])[: self._width + 1]

    def _obey(self, control: str) -> None:
        kind, digits = control[-1], control[2:-1]
        if kind in "hl":
            self._is_hidden = kind == "l"
            return
        number = int(digits) if digits.isdigit() else 0
        count = len(control) if kind == "\b" else max(1, number)
        if kind in "AF":
            self._go_up(count)
        elif kind in "BE":
            self._go_to(min(self._row + count, len(self._rows) - 1))
        elif kind in "JK":
            self._erase(number, below=kind == "J")
        if kind in "\rEF":
            self._column = 0
        elif kind in "\bD":
            self._column = max(0, self._column - count)
        elif kind in "CG":
            self._column = self._column + count if kind == "C" else count - 1
        self._came_by = kind if kind not in "JK" else ""

    def _erase(self, part: int, *, below: bool) -> None:
        """Clearing the whole screen takes nothing away."""
        if below and part:
            return
        row = self._rows[self._row]
        before, after = row.text[: self._column], row.text[self._column + 1 :]
        text = {0: before, 1: " " * min(len(row.text), self._column + 1) + after}.get(part, "")
        row.text, row.is_drawn = text, row.is_drawn or text != row.text or self._came_by == "\r"
        for lower in self._rows[self._row + 1 :] if below else ():
            lower.text, lower.is_drawn = "", True

    def _go_up(self, count: int) -> None:
        while count > self._row and self._given and len(self._rows) <= MAX_ROWS:
            self._rows.insert(0, _Row(self._given.pop()))
            self._row, self._reach = self._row + 1, len(self._rows) - 1
        target = max(0, self._row - count)
        for row in self._rows[target : self._row]:
            row.is_drawn = True
        self._go_to(target)

    def _go_to(self, target: int) -> None:
        for row in self._rows[min(target, self._row) : max(target, self._row) + 1]:
            row.left_at = self._now
        self._row, self._has_arrived = target, True

    def _end_line(self) -> None:
        row = self._rows[self._row]
        if row is self._rows[-1]:
            self._rows.append(_Row())
        self._go_to(self._row + 1)
        self._column, self._came_by = 0, "\n"
        if row.text and not row.is_drawn and not self._is_hidden:  # an empty row may lie on the way down to a bar
            self._give(self._row)
            self._reach = 0
        elif len(self._rows) > MAX_ROWS + 1:
            self._give(1)

    def _give(self, count: int) -> None:
        rows, self._rows, self._row = self._rows[:count], self._rows[count:], self._row - count
        self._ready += self._news(rows)
        self._given += map(str, rows)

    def _news(self, rows: list[_Row]) -> list[str]:
        lines = (str(row) for row in rows if row.is_news)
        return [line[: self._width] + " [line cut]" * (len(line) > self._width) for line in lines]
