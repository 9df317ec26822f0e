"""A real terminal for a lab's command, and a reading of what it shows."""

import fcntl
import os
import pty
import re
import select
import struct
import sys
import termios

from lab import TFLAUNCH, until

# As a login does it: the command leads a session, whose controlling terminal is its standard input.
LOG_IN = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execvp(sys.argv[1], sys.argv[1:])"


def left_on_screen(written):
    """The rows that an endless terminal is left with. It shares no code with the product's reading of a log."""
    rows, row, column = [[]], 0, 0
    for token in re.findall(r"(?s)\x1b\[[0-9;?]*[A-Za-z]|.", written):
        if token == "\n":
            row, column = row + 1, 0
            rows += [[]] * (row == len(rows))
        elif token in "\r\b":
            column = max(0, column - 1) if token == "\b" else 0
        elif len(token) == 1:
            rows[row] = [*rows[row][:column], *" " * (column - len(rows[row])), token, *rows[row][column + 1 :]]
            column += 1
        elif token[-1] in "AF":
            row, column = max(0, row - int(token[2:-1] or 1)), column * (token[-1] == "A")
        elif token[-1] in "KJ":
            rows[row] = [] if "2" in token else rows[row][:column]
            if token[-1] == "J":
                del rows[row + 1 :]
    return "\n".join("".join(row).rstrip() for row in rows).rstrip("\n").split("\n")


class Terminal:
    def __init__(self, lab, *args, program=TFLAUNCH, env=()):
        self._master, self._slave = pty.openpty()
        fcntl.ioctl(self._slave, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 200, 0, 0))
        self._modes, self._data, self._seen = self.modes(), b"", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._slave)
        env = {"TERM": "xterm", **dict(env)}
        command = ["-c", LOG_IN, program, *args]
        self.process = lab.start(*command, program=sys.executable, env=env, start_new_session=True, **streams)

    @property
    def written(self):
        while select.select([self._master], [], [], 0)[0]:
            self._data += os.read(self._master, 65536)
        return self._data.decode(errors="replace")

    @property
    def screen(self):
        return left_on_screen(self.written)

    def modes(self):
        return termios.tcgetattr(self._master)

    def expect(self, text):
        """Wait for the text, after all that was expected before."""

        def found():
            has_ended, at = self.process.poll() is not None, self.written.find(text, self._seen)
            assert at >= 0 or not has_ended, "\n".join(self.screen)
            return at >= 0 and at + len(text)

        self._seen = until(found)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def answer(self, *lines):
        """Type each line at the next prompt of the debugger."""
        for line in lines:
            self.expect("\n(Pdb) ")  # not one that readline draws again
            self.type(line + "\n")

    def finish(self, code=0):
        """The screen, once the command has ended and left the terminal as it found it."""
        until(lambda: self.written is not None and self.process.poll() is not None)
        screen = self.screen
        assert self.process.returncode == code, "\n".join(screen)
        assert self.modes() == self._modes
        self.close()
        return screen

    def close(self):
        os.close(self._master)
        os.close(self._slave)
