"""JSON lines over pipes, served from one thread. No peer can block the loop by not reading or writing."""

import json
import os
import selectors
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

MAX_LINE = 64 * 2**20
_READ_SIZE = 2**18

Sent = TypeVar("Sent", bound=Mapping[str, object])
OnMessage = Callable[[Any], None]
OnClose = Callable[[], None]


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, fd: int, events: int, ready: Callable[[], object]) -> None:
        self._selector.register(fd, events, ready)

    def forget(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def poll(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            # An earlier handler of this round may have closed the descriptor.
            if self._selector.get_map().get(key.fd) is key:
                key.data()


class Channel(Generic[Sent]):
    """Owns two descriptors. Lines that are not messages, such as a login banner, are dropped."""

    def __init__(self, poller: Poller, read_fd: int, write_fd: int, on_message: OnMessage, on_close: OnClose) -> None:
        self._poller, self._read_fd, self._write_fd = poller, read_fd, write_fd
        self._on_message, self._on_close = on_message, on_close
        self._incoming, self._outgoing = bytearray(), bytearray()
        self.closed = False
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        poller.watch(read_fd, selectors.EVENT_READ, self._read)

    @property
    def backlog(self) -> int:
        """Bytes that the peer has not taken yet."""
        return len(self._outgoing)

    def send(self, message: Sent) -> None:
        self.send_bytes(encode(message))

    def send_bytes(self, data: bytes) -> None:
        if self.closed:
            return
        idle = not self._outgoing
        self._outgoing += data
        if idle:
            self._write()
            if self._outgoing:
                self._poller.watch(self._write_fd, selectors.EVENT_WRITE, self._write)

    def drain(self) -> None:
        """Handle whatever has arrived, now."""
        while not self.closed and self._read():
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for fd in (self._read_fd, self._write_fd):
                self._poller.forget(fd)
                os.close(fd)

    def _write(self) -> None:
        try:
            del self._outgoing[: os.write(self._write_fd, self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # the reading side reports the end
        if not self._outgoing:
            self._poller.forget(self._write_fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._read_fd, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
            self._on_close()
            return False
        self._incoming += data
        if b"\n" in data:
            *lines, self._incoming = self._incoming.split(b"\n")
            for line in lines:
                self._deliver(line)
        elif len(self._incoming) > MAX_LINE:
            self._incoming.clear()
        return True

    def _deliver(self, line: bytearray) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            return
        if isinstance(message, dict) and "type" in message and not self.closed:
            self._on_message(message)
