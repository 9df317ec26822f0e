"""Sending files over a channel, a little at a time, so that they never hold up its other messages for long."""

import base64
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Generic

from tflaunch.wire.channel import Channel, Sent
from tflaunch.wire.messages import FileChunk

CHUNK = 3 * 2**16
_CHUNKS_PER_ROUND = 16


class Outbox(Generic[Sent]):
    def __init__(self, channel: Channel[Sent], on_add: Callable[[], None] = lambda: None) -> None:
        self._channel, self._on_add = channel, on_add
        self.streams: deque[Iterator[Sent]] = deque()

    def add(self, messages: Iterable[Sent]) -> None:
        self.streams.append(iter(messages))
        self._on_add()

    @property
    def has_room(self) -> bool:
        return self._channel.backlog < CHUNK and not self._channel.closed

    def pump(self) -> bool:
        """Whether more could be sent at once."""
        for _ in range(_CHUNKS_PER_ROUND):
            if not self.streams or not self.has_room:
                return False
            if (message := next(self.streams[0], None)) is None:
                self.streams.popleft()
            else:
                self._channel.send(message)
        return True


def pack(data: bytes) -> str:
    return base64.b64encode(data).decode()


def chunks(path: Path, name: str) -> Iterator[FileChunk]:
    with open(path, "rb") as file:
        mode, offset, last = os.fstat(file.fileno()).st_mode & 0o777, 0, False
        while not last:
            last = len(data := file.read(CHUNK)) < CHUNK
            yield {"name": name, "offset": offset, "data": pack(data), "last": last, "mode": mode}
            offset += len(data)


def inside(root: Path, name: str) -> Path:
    """A name from the other side must not lead out of its folder."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise PermissionError(1, "it leads out of its folder", name)
    return root / relative


def partial_of(path: Path) -> Path:
    """Where a file is until it is whole."""
    return path.with_name(f".tflaunch-{os.getpid()}.part")


def receive(root: Path, chunk: FileChunk) -> Path | None:
    """The file's path, once it is whole and in place."""
    path = inside(root, chunk["name"])
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(partial, "r+b" if chunk["offset"] else "wb") as file:
        file.seek(chunk["offset"])
        file.write(base64.b64decode(chunk["data"]))
    if not chunk["last"]:
        return None
    partial.chmod(chunk["mode"] | 0o600)
    return partial.replace(path)
