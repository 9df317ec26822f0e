"""Lending the viewer's terminal to a worker's debugger. `store.terminal` describes the exchange."""

import os
import select
import signal
import socket
import termios
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tflaunch.store import terminal
from tflaunch.store.files import try_lock
from tflaunch.store.paths import RunPaths

TICK = 0.1
_STDIN, _STDOUT = 0, 1


class Lender:
    """`stop` stops the run, for a user who quits the debugger."""

    def __init__(self, paths: RunPaths, stop: Callable[[], None]) -> None:
        self._paths, self._stop = paths, stop
        self._offer: int | None = None

    def offer(self) -> None:
        """Offer the terminal while this process may read from it. Of several viewers, the first has the offer."""
        if not _has_terminal():
            self.close()
        elif self._offer is None:
            with suppress(OSError):
                self._offer = try_lock(terminal.offer(self._paths))

    def close(self) -> None:
        if self._offer is not None:
            os.close(self._offer)
        self._offer = None

    def borrower(self, attempt: int) -> socket.socket | None:
        """The line to a worker that waits for the terminal."""
        self.offer()
        if self._offer is None or not os.path.exists(path := terminal.address(self._paths, attempt)):
            return None
        worker = socket.socket(socket.AF_UNIX)
        try:
            with terminal.shortened(path) as address:
                worker.connect(address)
        except OSError:
            worker.close()
            return None
        return worker

    def lend(self, worker: socket.socket, is_over: Callable[[], bool]) -> bool:
        """Wait until the worker is done with the terminal, or `is_over`. False if it has not given it back itself."""

        def send(byte: bytes) -> None:
            with suppress(OSError):
                worker.send(byte)

        with worker, ExitStack() as undo:
            # Under Ctrl-Z the worker would go on reading, and take keys from the shell.
            undo.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, signal.SIG_IGN))
            for number in (signal.SIGINT, signal.SIGWINCH):
                undo.callback(signal.signal, number, signal.signal(number, lambda got, _: send(bytes([got]))))
            answer = b""
            with suppress(OSError, termios.error):
                undo.callback(_restore, termios.tcgetattr(_STDIN))  # readline cannot, if its process is killed
                socket.send_fds(worker, [b"t"], [_STDIN, _STDOUT])
                while not select.select([worker], [], [], TICK)[0]:
                    if is_over():
                        return False
                answer = worker.recv(1)
            if answer == terminal.QUIT and os.isatty(_STDIN):  # one that hangs up reads like Ctrl-D
                self._stop()
                send(terminal.STOPPING)
            return bool(answer)


def _has_terminal() -> bool:
    if not (os.isatty(_STDIN) and os.isatty(_STDOUT)):
        return False
    with suppress(OSError):  # only a controlling terminal has a background
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    return True


def _restore(modes: list) -> None:
    with suppress(termios.error):
        termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
