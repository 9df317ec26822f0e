"""Where followers join: rank 0's own port, between attempts. Their connections stay up while TensorFlow has it."""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from tflaunch import __version__
from tflaunch.agent import network
from tflaunch.channel import Channel, Poller
from tflaunch.external.cluster import Cluster
from tflaunch.protocol import Message
from tflaunch.spec.config import RunConfig

GREETING_TIME = 5.0
MAX_GREETINGS = 256


def identity(config: RunConfig, cluster: Cluster) -> Message:
    """What all workers of a run must agree on."""
    return {"name": config.name, "cluster": cluster.jobs, "tflaunch version": __version__, "--raw": config.raw}


class Line:
    """A connection between the leader and a follower. Whoever owns it sets what it calls."""

    def __init__(self, poller: Poller, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = connection.getpeername()[0].removeprefix("::ffff:")
        self.heard_at = time.monotonic()
        self.on_message: Callable[[Message], None] = lambda message: None
        self.on_close: Callable[[], None] = lambda: None
        fd = connection.detach()
        self.channel = Channel(poller, fd, os.dup(fd), self._hear, lambda: self.on_close())
        self.send = self.channel.send

    def _hear(self, message: Message) -> None:
        self.heard_at = time.monotonic()
        self.on_message(message)

    def close(self, deadline: float = 0.0) -> None:
        # Unread data would turn the close into a reset, which can overtake our last message.
        self.on_message, self.on_close = lambda message: None, lambda: None
        self.channel.drain()
        self.channel.close()


class Door:
    def __init__(self, poller: Poller, port: int, welcome: Message, admit: Callable[[Line, Message], bool]) -> None:
        self._poller, self._welcome, self._admit = poller, welcome, admit
        self._socket = network.listen(port)
        self._waiting: list[Line] = []
        poller.watch(self._socket.fileno(), selectors.EVENT_READ, self._greet)

    def _greet(self) -> None:
        while self._waiting and (
            len(self._waiting) >= MAX_GREETINGS or time.monotonic() - self._waiting[0].heard_at > GREETING_TIME
        ):
            self._waiting.pop(0).close()
        with suppress(OSError), self._socket.accept()[0] as connection:
            line = Line(self._poller, connection)
            line.on_message = lambda message: self._hear(line, message)
            line.send(self._welcome)
            self._waiting.append(line)

    def _hear(self, line: Line, hello: Message) -> None:
        self._waiting.remove(line)
        if hello["type"] != "hello" or not self._admit(line, hello):
            line.close()

    def close(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._socket.close()
        for line in self._waiting:
            line.close()
