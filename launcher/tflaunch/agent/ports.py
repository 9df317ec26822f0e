"""Holding ports from the moment they are chosen until the workers listen on them."""

from __future__ import annotations

import socket
import sys


class Reservation:
    """A bound socket that does not listen keeps the port from other programs, but lets gRPC have it."""

    def __init__(self, count: int) -> None:
        self._sockets = [_bind(0) for _ in range(count)]
        self.ports: list[int] = [held.getsockname()[1] for held in self._sockets]

    def hand_over(self) -> None:
        if sys.platform != "linux":  # only Linux lets a second socket bind the same address
            self.release()

    def release(self) -> None:
        for held in self._sockets:
            held.close()


def _bind(port: int) -> socket.socket:
    held = socket.socket()
    try:
        held.bind(("", port))
    except OSError:
        held.close()
        raise
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return held
