"""Follow a growing log in bounded memory and time, and read its lines as a terminal would leave them."""

import codecs
import os
import re
import time
from pathlib import Path

from tflaunch.store.rows import MAX_LINE, Rows

MAX_BACKLOG = 2 << 20
CHUNK = 128 << 10

_OPEN_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]+)?\Z")
_MAX_ESCAPE = 512


class Tail:
    """The options are those of `Rows`. With patience, the last rows come only if `read` is also called while nothing is new."""

    def __init__(self, path: Path, patience: float = 0.0, width: int = MAX_LINE) -> None:
        self._path, self._offset, self._new_rows = path, 0, lambda: Rows(patience, width)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows, self._open_escape = self._new_rows(), ""

    @property
    def partial(self) -> str:
        """The lines that may still change: bars, and one that has no end yet."""
        return "\n".join(self._rows.open)

    def take_partial(self) -> str:
        lines, self._rows = self.partial, self._new_rows()
        return lines

    def backlog(self) -> int:
        try:
            return max(0, os.stat(self._path).st_size - self._offset)
        except OSError:
            return 0

    def skip(self) -> int:
        """Move to the first whole line of the file's last chunk, and return the number of bytes passed over."""
        skipped = self.backlog() - CHUNK
        if skipped <= 0:
            return 0
        skipped += self._chunk(self._offset + skipped).rstrip(b"\n").find(b"\n") + 1
        self._offset += skipped
        self._decoder.reset()
        self._rows, self._open_escape = self._new_rows(), ""
        return skipped

    def read(self) -> list[str]:
        """The lines that the next chunk finishes."""
        data = self._chunk(self._offset)
        self._offset += len(data)
        text, self._open_escape = self._open_escape + self._decoder.decode(data), ""
        if match := _OPEN_ESCAPE.search(text, max(0, len(text) - _MAX_ESCAPE)):
            text, self._open_escape = text[: match.start()], match.group()
        return self._rows.write(text, time.monotonic())

    def _chunk(self, offset: int) -> bytes:
        try:
            with open(self._path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), CHUNK, offset)
        except OSError:
            return b""
