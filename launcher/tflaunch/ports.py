"""Holding ports from the moment they are chosen until the workers listen on them."""

import errno
import socket
from contextlib import suppress


class Reservation:
    """A bound socket that does not listen keeps the port from other programs, but lets gRPC have it."""

    def __init__(self, count: int, span: tuple[int, int] | None) -> None:
        self._sockets = _bind_within(count, *span) if span else [_bind(0) for _ in range(count)]
        self.ports: list[int] = [held.getsockname()[1] for held in self._sockets]

    def release_one(self, port: int) -> None:
        self._sockets[self.ports.index(port)].close()

    def release(self) -> None:
        for held in self._sockets:
            held.close()


def _bind_within(count: int, low: int, high: int) -> list[socket.socket]:
    """Ports in TIME_WAIT, as after an attempt, are a last resort: that cannot be told from another run's hold."""
    found: dict[int, socket.socket] = {}
    for reuse in (False, True):
        for port in range(low, high + 1):
            if len(found) < count and port not in found:
                with suppress(OSError):
                    found[port] = _bind(port, reuse=reuse)
    if len(found) < count:
        for held in found.values():
            held.close()
        reason = f"fewer than {count} of {low}-{high} are free. Widen the range in the spec"
        raise OSError(errno.EADDRINUSE, reason, "ports")
    return list(found.values())


def _bind(port: int, *, reuse: bool = False) -> socket.socket:
    held = socket.socket()
    try:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        held.bind(("", port))
    except OSError:
        held.close()
        raise
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return held
