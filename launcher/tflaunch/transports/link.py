"""The supervisor's end of one agent."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from tflaunch.channel import Channel, Poller
from tflaunch.protocol import Message


class Link:
    def __init__(
        self,
        poller: Poller,
        command: list[str],
        log: Path,
        on_message: Callable[[Message], None],
        on_close: Callable[[str], None],
    ) -> None:
        (read_fd, their_stdout), (their_stdin, write_fd) = os.pipe(), os.pipe()
        with open(log, "ab") as stderr:
            self._process = subprocess.Popen(
                command, stdin=their_stdin, stdout=their_stdout, stderr=stderr, start_new_session=True
            )
        os.close(their_stdin)
        os.close(their_stdout)
        self._channel = Channel(poller, read_fd, write_fd, on_message, lambda: on_close(f"its agent ended (see {log})"))

    def send(self, message: Message) -> None:
        self._channel.send(message)

    def close(self) -> None:
        """An agent whose pipe closes ends its workers and exits."""
        self._channel.close()

    def wait(self, deadline: float) -> None:
        try:
            self._process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self.close()
        self._process.kill()
        self._process.wait()
