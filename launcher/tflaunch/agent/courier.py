"""Bringing a remote host's logs and output files back to the supervisor."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.agent.preparation import Host
from tflaunch.store import transfer
from tflaunch.wire.protocol import Message

MAX_LOG_LAG = 2**25
LAST_WORDS = 2**20  # bytes of a log that go ahead of a worker's last message


class LogStream:
    """A log that outruns the link is thinned, not waited for."""

    def __init__(self, path: Path, attempt: int, rank: int, send: Callable[[Message], None]) -> None:
        self._path, self._send, self._offset = path, send, 0
        self._header = {"type": "log", "attempt": attempt, "rank": rank}

    def send_some(self, lag: int = MAX_LOG_LAG) -> bool:
        data = b""
        with suppress(OSError), open(self._path, "rb") as file:
            if (skipped := file.seek(0, os.SEEK_END) - self._offset - lag) > 0:
                self._offset += skipped
                note = f"\n[tflaunch: {skipped:,} bytes are only in {self._path} on the worker's host]\n"
                self._send({**self._header, "data": transfer.pack(note.encode())})
            data = os.pread(file.fileno(), transfer.CHUNK, self._offset)
        if data:
            self._offset += len(data)
            self._send({**self._header, "data": transfer.pack(data)})
        return len(data) == transfer.CHUNK

    def send_rest(self) -> None:
        for _ in range(LAST_WORDS // transfer.CHUNK + 1):
            if not self.send_some(LAST_WORDS):
                return


def outputs(host: Host) -> Iterator[Message]:
    """What the run wrote in its run folder and its working folder."""
    assert host.copy
    began, paths = (host.paths.internal / "began").stat().st_mtime_ns, host.paths
    ours = {paths.internal, paths.logs, paths.checkpoints, host.checkpoints}
    for type, root in (("run_file", paths.root), ("work_file", Path(host.project))):
        for folder, names, files in os.walk(root):
            if "pyvenv.cfg" in files:
                files = names[:] = []
            names[:] = [
                name
                for name in names
                if Path(folder, name) not in ours and not name.startswith(("__pycache__", ".tflaunch"))
            ]
            for path in (Path(folder, name) for name in files):
                with suppress(OSError):
                    is_new = path.lstat().st_ctime_ns >= began and not host.copy.is_as_sent(path)
                    if is_new and path.is_file() and not path.is_symlink():
                        yield from transfer.chunks(path, type, str(path.relative_to(root)))
    yield {"type": "collected"}
