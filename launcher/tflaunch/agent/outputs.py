"""Bringing a remote host's logs and output files back to the supervisor."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.agent.preparation import HostSetup
from tflaunch.store import transfer
from tflaunch.wire.messages import FromAgent, OfWorker

MAX_LOG_LAG = 2**25
LAST_WORDS = 2**20  # bytes of a log that go ahead of a worker's last message


class LogStream:
    """Sends a worker's log as it grows. One that outruns the link is thinned, not waited for."""

    def __init__(self, path: Path, worker: OfWorker, send: Callable[[FromAgent], None]) -> None:
        self._path, self._worker, self._send, self._offset = path, worker, send, 0

    def send_some(self, lag: int = MAX_LOG_LAG) -> bool:
        data = b""
        with suppress(OSError), open(self._path, "rb") as file:
            if (skipped := file.seek(0, os.SEEK_END) - self._offset - lag) > 0:
                self._offset += skipped
                note = f"\n[tflaunch: {skipped:,} bytes are only in {self._path} on the worker's host]\n"
                self._send({"type": "log", **self._worker, "data": transfer.pack(note.encode())})
            data = os.pread(file.fileno(), transfer.CHUNK, self._offset)
        if data:
            self._offset += len(data)
            self._send({"type": "log", **self._worker, "data": transfer.pack(data)})
        return len(data) == transfer.CHUNK

    def send_rest(self) -> None:
        for _ in range(LAST_WORDS // transfer.CHUNK + 1):
            if not self.send_some(LAST_WORDS):
                return


def collect(host: HostSetup) -> Iterator[FromAgent]:
    """What the run wrote in its run folder and its working folder."""
    assert host.copy
    began, paths = (host.paths.internal / "began").stat().st_mtime_ns, host.paths
    ours = {paths.internal, paths.logs, paths.checkpoints, host.checkpoints}
    ours |= {paths.outputs} if host.workspace else set()  # which the working folder leads to
    for root in () if host.config.get("is_searcher") else (paths.root, Path(host.folder)):
        for folder, names, files in os.walk(root):
            if "pyvenv.cfg" in files:
                files = names[:] = []
            visible = [name for name in names if not name.startswith(("__pycache__", ".tflaunch"))]
            names[:] = [name for name in visible if Path(folder, name) not in ours]
            for path in (Path(folder, name) for name in files):
                with suppress(OSError):
                    is_new = path.lstat().st_ctime_ns >= began and not host.copy.is_as_sent(path)
                    if is_new and path.is_file() and not path.is_symlink():
                        for chunk in transfer.chunks(path, str(path.relative_to(root))):
                            yield {"type": "run_file" if root == paths.root else "work_file", **chunk}
    yield {"type": "collected"}
