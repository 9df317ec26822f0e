"""Follow a growing log in bounded memory and time, and read its lines as a terminal would leave them."""

import codecs
import os
import re
from pathlib import Path

from tflaunch.text import printable

MAX_LINE = 4000  # characters
MAX_BACKLOG = 2 << 20
CHUNK = 128 << 10

_MOVES = re.compile(r"(\r|\x08+|\x1b\[[02]?K)")
_OPEN_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?)?\Z")
_MAX_ESCAPE = 512


class _Line:
    def __init__(self) -> None:
        self._text, self._cursor, self._rewritten = "", 0, False

    def write(self, text: str) -> None:
        for index, piece in enumerate(_MOVES.split(text)):
            if index % 2 == 0:
                piece = printable(piece)
                start, self._cursor = self._cursor, self._cursor + len(piece)
                if piece and start <= MAX_LINE:
                    self._text = (self._text[:start].ljust(start) + piece + self._text[self._cursor :])[: MAX_LINE + 1]
                continue
            self._rewritten = True
            if piece == "\r":
                self._cursor = 0
            elif piece[0] == "\b":
                self._cursor = max(0, self._cursor - len(piece))
            else:
                self._text = "" if "2" in piece else self._text[: self._cursor]

    def __str__(self) -> str:
        text = self._text.rstrip(" ") if self._rewritten else self._text
        return text[:MAX_LINE] + " [line cut]" if len(text) > MAX_LINE else text


class Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._line, self._open_escape = _Line(), ""

    @property
    def partial(self) -> str:
        """The line that has no end yet."""
        return str(self._line)

    def take_partial(self) -> str:
        line, self._line = self.partial, _Line()
        return line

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
        self._line, self._open_escape = _Line(), ""
        return skipped

    def read(self) -> list[str]:
        """The lines that the next chunk finishes."""
        data = self._chunk(self._offset)
        self._offset += len(data)
        text, self._open_escape = self._open_escape + self._decoder.decode(data), ""
        if match := _OPEN_ESCAPE.search(text, max(0, len(text) - _MAX_ESCAPE)):
            text, self._open_escape = text[: match.start()], match.group()
        *lines, rest = text.split("\n")
        for index, line in enumerate(lines):
            if index == 0 or len(line) > MAX_LINE or not line.isprintable():
                self._line.write(line)
                lines[index] = self.take_partial()
        self._line.write(rest)
        return lines

    def _chunk(self, offset: int) -> bytes:
        try:
            with open(self._path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), CHUNK, offset)
        except OSError:
            return b""
