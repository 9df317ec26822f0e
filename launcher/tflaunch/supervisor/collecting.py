"""Taking in a remote chief's files: at the end of the run, and in its midst for `tflaunch fetch`."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tflaunch.store import replies, transfer
from tflaunch.store.files import append_record, read_records
from tflaunch.store.paths import RunPaths
from tflaunch.wire import messages
from tflaunch.wire.events import notice
from tflaunch.wire.messages import Arrived, News, Reply

PROGRESS_BYTES = 2**24


class Collector:
    """For one connection. A file is known by a key, which is its chunks' type and its name, with a colon between them."""

    def __init__(self, paths: RunPaths, host: str, emit: Callable[[News], None]) -> None:
        self._paths, self._host, self._emit = paths, host, emit
        self._ledger = paths.internal / "fetched.jsonl"
        self._askers: deque[str] = deque()  # the agent serves them in turn
        self._origin = ""
        self._fetched: dict[str, tuple[list[int], list[int]]] = {}  # each file's stamp there and here
        self._partial: Path | None = None
        self._failed = ""
        self._arrived: list[Arrived] = []
        self._removed: list[str] = []
        self._problems: list[str] = []
        self._bytes = 0
        self._has_brought = False

    def order(self, order: messages.FetchOrder, origin: str) -> messages.FetchOrder:
        """Add the files that were fetched from that very folder, and are still here as they came."""
        self._origin = origin
        noted = {key: (there, here) for source, key, there, here in read_records(self._ledger) if source == origin}
        self._fetched = {key: stamps for key, stamps in noted.items() if _stamp(self._place(key)) == stamps[1]}
        self._askers.extend([order["id"]] if "id" in order else [])
        return {**order, "have": {key: there for key, (there, _) in self._fetched.items()}}

    def _root(self, key: str) -> Path:
        """A host's files must not replace the run's own records."""
        paths, (type, _, name) = self._paths, key.partition(":")
        reserved = name.partition("/")[0] in (paths.journal.name, paths.internal.name, paths.checkpoints.name)
        return paths.outputs if type == "work_file" or reserved else paths.root

    def _place(self, key: str) -> Path:
        return self._root(key) / key.partition(":")[2]

    def store(self, chunk: messages.OutputChunk) -> None:
        root = self._root(key := f"{chunk['type']}:{chunk['name']}")
        if not chunk["offset"]:
            self._drop_partial()
            self._failed = ""
        elif key == self._failed:
            return
        try:
            self._partial = transfer.partial_of(transfer.inside(root, chunk["name"]))
            path = transfer.receive(root, chunk)
        except OSError as error:
            self._drop_partial()
            self._failed, problem = key, f"cannot bring back {chunk['name']} from {self._host}: {error.strerror}"
            self._problems.append(problem) if self._askers else self._emit(notice(problem))
            return
        before, self._bytes = self._bytes, self._bytes + len(chunk["data"]) * 3 // 4
        if self._askers and before // PROGRESS_BYTES < self._bytes // PROGRESS_BYTES:
            self._reply({"type": "progress", "bytes": self._bytes})
        if path and "stamp" in chunk:
            append_record(self._ledger, [self._origin, key, chunk["stamp"], _stamp(path)])
            self._arrived.append({"path": str(path), "bytes": chunk["stamp"][0]})
        if path and root == self._paths.outputs and not self._has_brought:
            self._has_brought = True
            self._emit({"type": "file", "path": str(root)})

    def remove(self, keys: list[str]) -> None:
        """The script has deleted these since they were fetched. The run must leave what it would have left anyway."""
        for key in (key for key in keys if key in self._fetched):
            root, path = self._root(key), self._place(key)
            with suppress(OSError):
                if _stamp(path) == self._fetched[key][1]:
                    path.unlink()
                    self._removed.append(str(path))
                    for folder in (folder for folder in path.parents if root in folder.parents):
                        folder.rmdir()

    def finish(self, end: messages.FetchEnd) -> None:
        self._drop_partial()
        busy = [str(self._place(key)) for key in end["busy"]]
        lists = self._arrived, self._removed, self._problems
        self._arrived, self._removed, self._problems, self._bytes = [], [], [], 0
        self._reply(
            messages.Fetched(
                type="fetched",
                host=self._host,
                arrived=lists[0],
                removed=lists[1],
                problems=lists[2],
                unchanged=end["unchanged"],
                busy=busy,
            )
        )
        self._askers.popleft()

    def close(self) -> None:
        self._drop_partial()
        while self._askers:
            reason = f"the connection to {self._host} ended before all its files had come. Those that came are whole"
            self._reply({"type": "refused", "reason": reason})
            self._askers.popleft()

    def _reply(self, reply: Reply) -> None:
        replies.send(self._paths, self._askers[0], reply)

    def _drop_partial(self) -> None:
        with suppress(OSError):
            if self._partial:
                self._partial.unlink()
        self._partial = None


def _stamp(path: Path) -> list[int]:
    with suppress(OSError):
        found = os.lstat(path)
        return [found.st_ino, found.st_size, found.st_mtime_ns]
    return []
