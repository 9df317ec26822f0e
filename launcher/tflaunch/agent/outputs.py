"""Bringing a remote host's logs and output files back to the supervisor."""

import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tflaunch.agent import fetching
from tflaunch.agent.preparation import HostSetup
from tflaunch.store import transfer
from tflaunch.wire.messages import FetchEnd, FromAgent, OfWorker

MAX_LOG_LAG = 2**25
LAST_WORDS = 2**20  # bytes of a log that go ahead of a worker's last message
MAX_STRETCH = 0.01  # seconds
_IN_PASSING = re.compile(r"^\.tflaunch|^\..*\.[0-9]+-[0-9]+\.tmp$")  # our names for a file that is not yet in place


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


Kind = Literal["run_file", "work_file"]
Have = dict[str, list[int]]  # see `FetchOrder`


def collect(host: HostSetup, have: Have) -> Iterator[FromAgent]:
    """What the run wrote in its run folder and its working folder."""

    def send(kind: Kind, name: str, path: Path) -> Iterator[FromAgent]:
        for chunk in transfer.chunks(path, name):
            yield {"type": kind, **chunk}

    yield from _send_all(host, have, send)
    yield {"type": "collected"}


def fetch(host: HostSetup, have: Have, pids: list[int]) -> Iterator[FromAgent]:
    """The same while the workers run, without what the supervisor has and what they are in the midst of writing."""
    end, writers = FetchEnd(type="fetch_end", unchanged=0, busy=[]), fetching.Writers(pids)

    def send(kind: Kind, name: str, path: Path) -> Iterator[FromAgent | None]:
        if _IN_PASSING.search(path.name):
            return
        with open(path, "rb") as file:
            found, key, is_whole = os.fstat(file.fileno()), f"{kind}:{name}", False
            if (stamp := fetching.stamp(found)) == have.get(key):
                end["unchanged"] += 1
                return
            for chunk in () if writers.is_unfinished(path, found) else fetching.steady_chunks(file, found, name):
                is_whole = bool(chunk and chunk["last"])
                yield {"type": kind, "stamp": stamp, **chunk} if chunk else None
            end["busy"] += [] if is_whole else [key]

    yield from _send_all(host, have, send)
    yield end


def _send_all(
    host: HostSetup, have: Have, send: Callable[[Kind, str, Path], Iterator[FromAgent | None]]
) -> Iterator[FromAgent]:
    """A long stretch with nothing to send would keep the agent from its other duties, so it is broken by beats."""
    roots: dict[Kind, Path] = {"run_file": host.paths.root, "work_file": Path(host.folder)}

    def steps() -> Iterator[FromAgent | None]:
        # What stands in a new file's way goes first. The rest goes last, since its successor may never arrive.
        yield from _gone(roots, have, in_the_way=True)
        for kind, root in () if host.config.get("is_searcher") else roots.items():
            for path in _written(host, root):
                with suppress(OSError):
                    yield from send(kind, str(path.relative_to(root)), path) if path else ()
                yield None
        yield from _gone(roots, have, in_the_way=False)

    sent_at = time.monotonic()
    for message in steps():
        if message or time.monotonic() - sent_at > MAX_STRETCH:
            yield message or {"type": "beat", "workers": []}
            sent_at = time.monotonic()


def _gone(roots: dict[Kind, Path], have: Have, *, in_the_way: bool) -> Iterator[FromAgent | None]:
    """Those that are deleted, or else those whose name a folder has taken, or whose folder's name a file has."""
    keys = []
    for kind, root in roots.items():
        for key in (key for key in have if key.startswith(kind)):
            try:
                keys += [key] * (stat.S_ISDIR((root / key.partition(":")[2]).lstat().st_mode) and in_the_way)
            except OSError as error:
                keys += [key] * isinstance(error, NotADirectoryError if in_the_way else FileNotFoundError)
            yield None
    if keys:
        yield {"type": "gone", "keys": keys}


def _written(host: HostSetup, root: Path) -> Iterator[Path | None]:
    """The run's files in a folder, and None for each that is not."""
    assert host.copy
    paths, workspace = host.paths, host.workspace
    began, copies = (paths.internal / "began").stat().st_mtime_ns, workspace.copies() if workspace else {}
    ours = {paths.internal, paths.logs, paths.checkpoints, host.checkpoints}
    ours |= {paths.outputs, Path(host.folder)} if workspace else set()  # one leads to the other
    for folder, names, files in os.walk(root):
        if "pyvenv.cfg" in files:
            files = names[:] = []
        visible = [name for name in names if not name.startswith(("__pycache__", ".tflaunch"))]
        names[:] = [name for name in visible if Path(folder, name) not in ours]
        for path in (Path(folder, name) for name in files):
            is_own = False
            with suppress(OSError):
                is_new = path.lstat().st_ctime_ns >= began and not host.copy.is_as_sent(path)
                is_given = workspace and workspace.is_as_given(str(path), copies)
                is_own = is_new and not is_given and path.is_file() and not path.is_symlink()
            yield path if is_own else None
