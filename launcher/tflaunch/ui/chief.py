"""The part of one attempt's chief log that the user should see."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from itertools import takewhile
from pathlib import Path

from tflaunch.store.paths import RunPaths
from tflaunch.store.rows import PATIENCE
from tflaunch.store.tail import CHUNK, MAX_BACKLOG, Tail
from tflaunch.text import plural, size
from tflaunch.ui.noise import NoiseFilter
from tflaunch.wire.messages import END_OF_OUTPUT

RECENT_LINES = 10
MAX_HELD = 1000  # lines
_TRACEBACK = "Traceback (most recent call last):"

# The script's lines, or a remark about those left out.
Piece = list[str] | str


class ChiefOutput:
    """Call `read` a few times a second for the finished lines, and show `latest` in place below them.

    Neither holds a control character other than a tab or a newline, so no terminal is needed.
    """

    def __init__(self, run_dir: Path, attempt: int, raw: bool) -> None:
        self._path = RunPaths(run_dir).worker_log(attempt, 0)
        self._tail, self._noise = Tail(self._path, PATIENCE), NoiseFilter()
        self._end = _TRACEBACK if raw else END_OF_OUTPUT
        self._raw, self._hiding, self._blank = raw, False, False
        self._held: list[str] = []
        self._held_last: deque[str] = deque(maxlen=MAX_HELD)
        self._held_count, self._held_skipped = 0, 0

    @property
    def latest(self) -> str:
        """What is still being written or redrawn, with a line for each bar."""
        noise, lines = copy(self._noise), [] if self._hiding else self._tail.partial.split("\n")
        shown = (line for line in takewhile(self._end.__ne__, lines) if not noise.hides(line))
        return "\n".join(filter(str.strip, shown))

    def recent(self) -> list[str]:
        self._tail.skip()
        return self._visible(self._tail.read())[-RECENT_LINES:]

    def read(self, *, to_end: bool = False) -> Iterator[Piece]:
        """One chunk, or with `to_end` all that the file holds now, `latest` too."""
        if self._hiding and not self._raw:
            return
        if self._tail.backlog() > MAX_BACKLOG:
            # The lines just ahead are often the ones that explain a flood.
            yield self._visible(self._tail.read())
            skipped = self._tail.skip()
            if self._hiding:
                self._held_skipped += skipped
            else:
                yield self._skipped(size(skipped))
        chunks = max(1, -(-self._tail.backlog() // CHUNK))
        for _ in range(min(chunks, MAX_BACKLOG // CHUNK if to_end else 1)):
            yield self._visible(self._tail.read())
        if to_end and (rest := self._tail.take_partial()):
            yield self._visible(rest.split("\n"))

    def release(self) -> Iterator[Piece]:
        """What was held back in case of an error that did not come."""
        yield [""] * self._blank + self._held
        if self._held_skipped:
            yield self._skipped(f"over {size(self._held_skipped)}")
        elif (dropped := self._held_count - len(self._held) - len(self._held_last)) > 0:
            yield self._skipped(plural(dropped, "line"))
        yield list(self._held_last)

    def _skipped(self, amount: str) -> str:
        return f"skipped {amount} of output; all of it is in {self._path}"

    def _visible(self, lines: list[str]) -> list[str]:
        shown = []
        for line in lines:
            if self._noise.hides(line):
                continue
            self._hiding = self._hiding or line == self._end
            if not self._hiding:
                # An empty line waits for the next, as the worker writes one ahead of its marker.
                if self._blank:
                    shown.append("")
                self._blank = not line
                if line:
                    shown.append(line)
            elif self._raw:
                (self._held if len(self._held) < MAX_HELD else self._held_last).append(line)
                self._held_count += 1
        return shown
