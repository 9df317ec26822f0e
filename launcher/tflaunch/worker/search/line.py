"""The line between a searcher and its chief: JSON messages, once each end has shown that it knows the secret."""

import json
import os
import socket
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from tflaunch.wire.settings import SEARCH_SECRET_VARIABLE
from tflaunch.worker.core.runtime import run

# A host that is lost closes no connection. These find that out in 20 s, and the chief then hands its trial to another.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000, "TCP_NODELAY": 1}

Message = dict[str, Any]


class Line:
    def __init__(self, connected: socket.socket, *, is_chiefs: bool) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(vars(socket).__contains__, _KEEPALIVE):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
        self._connection = Connection(os.dup(connected.fileno()))
        for step in (deliver_challenge, answer_challenge)[:: 1 if is_chiefs else -1]:
            step(self._connection, run.launch_env[SEARCH_SECRET_VARIABLE].encode())

    def send(self, message: Message) -> None:
        self._connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Message:
        return dict(json.loads(self._connection.recv_bytes()))

    def close(self) -> None:
        self._connection.close()
