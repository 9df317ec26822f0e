"""Standard output as the views need it: it may be a terminal, a pipe, ASCII only, or gone."""

import contextlib
import os
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

_ASCII = str.maketrans("━─▁▂▃▄▅▆▇█●○✓✗·…", "=-_.,-~+*#*o+x-~")


class Printer:
    def __init__(self) -> None:
        self._stream = sys.stdout
        self._gone = self._stream is None or self._stream.closed
        self.terminal = not self._gone and self._stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        coloured = self.terminal and not os.environ.get("NO_COLOR")
        self._console = Console(color_system="standard" if coloured else None, force_terminal=coloured)

    def size(self) -> tuple[int, int]:
        try:
            width, height = os.get_terminal_size(self._stream.fileno())
        except (OSError, ValueError):
            width = height = 0
        return width or 80, height or 24

    def styled(self, lines: Iterable[Text]) -> str:
        """The lines as a string, never wrapped or cut."""
        parts = []
        for line in lines:
            for text, style, _ in line.render(self._console, end="\n"):
                parts.append(style.render(text) if style and self._console.color_system else text)
        return "".join(parts)

    def print(self, lines: Iterable[Text]) -> None:
        self.write(self.styled(lines))

    def write(self, text: str) -> None:
        if self._gone or not text:
            return
        encoding = self._stream.encoding or "utf-8"
        try:
            text.encode(encoding)
        except UnicodeEncodeError:
            text = text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
        try:
            self._stream.write(text)
            self._stream.flush()
        except (OSError, ValueError):
            self._gone = True
            # Python flushes again at exit, and would report the same error there.
            with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self._stream.fileno())
