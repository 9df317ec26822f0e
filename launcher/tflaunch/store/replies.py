"""A command's question to a run's supervisor, and the answers. Both are files, so they also cross a shared file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from tflaunch.errors import cannot
from tflaunch.store import runs
from tflaunch.store.files import read_records
from tflaunch.store.paths import RunPaths
from tflaunch.wire.channel import encode
from tflaunch.wire.messages import Reply


def _path(paths: RunPaths, id: str) -> Path:
    return paths.requests / f"reply-{os.path.basename(id)}"


def send(paths: RunPaths, id: str, reply: Reply) -> None:
    """Nothing is written once the command has gone."""
    with suppress(OSError, ValueError), open(os.open(_path(paths, id), os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(encode(reply))


class Replies:
    def __init__(self, path: Path) -> None:
        self._path, self._count = path, 0

    def take(self) -> list[Reply]:
        """Those that have come since the last call."""
        new = list(read_records(self._path))[self._count :]
        self._count += len(new)
        return new


@contextmanager
def asking(paths: RunPaths, type: Literal["stacks", "fetch"]) -> Iterator[Replies]:
    """A question that has not been taken by the end is withdrawn."""
    left = [path := _path(paths, id := os.urandom(8).hex())]
    try:
        with cannot(f"leave the request in {paths.requests}"):
            path.touch(0o600)
            left.append(runs.request(paths, {"type": type, "id": id}))
        yield Replies(path)
    finally:
        for path in left:
            with suppress(OSError):
                path.unlink()
