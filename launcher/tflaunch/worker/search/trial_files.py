"""Bringing a trial's files to the chief before the trial counts as ended, and an earlier trial's to a searcher.

A file is named by its root, which is "project", "run" or a trial's folder, and its path there. Its checksum goes
first, so nothing is sent that the other end has, as it does where both have one disk.
"""

import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.store import transfer
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import handles, opening, own_folder
from tflaunch.worker.search.line import Message

REQUESTS = ("compare", "put", "list", "get")
_ORACLES = "trial.json"  # which the chief alone writes

_placing = threading.Lock()

Stamps = dict[Path, tuple[int, int]]


def _digest(path: Path) -> str | None:
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        while data := file.read(2**20):
            digest.update(data)
        return digest.hexdigest()
    return None


def _files(root: Path, but: tuple[Path, ...] = ()) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if Path(folder, name) not in but and name != "__pycache__"]
        yield from (path for name in files if (path := Path(folder, name)).is_file() and not path.is_symlink())


def _stamps(root: Path, but: tuple[Path, ...] = ()) -> Stamps:
    stamps = {}
    for path in _files(root, but):
        with suppress(FileNotFoundError):
            stamps[path] = (found := path.stat()).st_size, found.st_mtime_ns
    return stamps


def _chunk(path: Path, offset: int) -> Message:
    with open(path, "rb") as file:
        data, mode = os.pread(file.fileno(), transfer.CHUNK, offset), os.fstat(file.fileno()).st_mode & 0o777
    return {"data": transfer.pack(data), "size": len(data), "last": len(data) < transfer.CHUNK, "mode": mode}


def _store(folder: Path, name: str, chunk: Message) -> Path | None:
    offset, data, last, mode = (chunk[key] for key in ("offset", "data", "last", "mode"))
    return transfer.receive(folder, {"name": name, "offset": offset, "data": data, "last": last, "mode": mode})


def answer(request: Message, folder_of: Callable[[str], str], inbox: Path) -> Message:
    """On the chief. `inbox` is for a file that is not yet whole."""
    roots = {"project": run.project, "run": run.paths.root}
    root = roots.get(request["root"]) or Path(folder_of(request["root"].removeprefix("trial ")))
    if request["type"] == "list":
        return {"files": {str(path.relative_to(root)): _digest(path) for path in _files(root) if path.name != _ORACLES}}
    path = transfer.inside(root, request["name"])
    if request["type"] == "compare":
        return {"is_same": _digest(path) == request["digest"]}
    if request["type"] == "get":
        return _chunk(path, request["offset"])
    if whole := _store(inbox, "whole", request["chunk"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _placing:
            if request["appends"]:
                with open(whole, "rb") as lines, open(path, "ab") as log:
                    shutil.copyfileobj(lines, log)
            else:
                shutil.move(whole, path)
    return {}


class Sender:
    def __init__(self, ask: Callable[[Message], Message]) -> None:
        self._ask = ask
        self._roots: dict[str, Path] = {}
        if own_folder.workspace():  # which a searcher has where it cannot work in the chief's folder
            self._roots = {"project": run.project, "run": Path(os.path.realpath(run.paths.root))}
        self.left_out: tuple[Path, ...] = ()
        self._known = {name: self._look(name) for name in self._roots}

    def _look(self, root: str) -> Stamps:
        paths = run.paths
        ours = (paths.internal, paths.logs, paths.checkpoints, paths.workspace)
        return _stamps(self._roots[root], (*(Path(os.path.realpath(path)) for path in ours), *self.left_out))

    def watch(self, trial: str, folder: str) -> None:
        """What changes in the trial's folder from now on goes with the next `send`."""
        self._roots[root := f"trial {trial}"] = Path(os.path.realpath(folder))
        self._known[root] = self._look(root)

    def send(self) -> None:
        opening.flush_texts()
        copies = workspace.copies() if (workspace := own_folder.workspace()) else {}
        for root in list(self._roots):
            before, self._known[root] = self._known[root], self._look(root)
            for path, stamp in self._known[root].items():
                if stamp == before.get(path) or (root.startswith("trial ") and path.name == _ORACLES):
                    continue
                if not (workspace and workspace.is_as_given(str(path), copies)):
                    with suppress(FileNotFoundError):
                        self._send(root, path)
            if root.startswith("trial "):
                del self._roots[root], self._known[root]

    def _send(self, root: str, path: Path) -> None:
        """Of a log that all searchers add to, only the new lines."""
        named = {"root": root, "name": str(path.relative_to(self._roots[root]))}
        start = None if root.startswith("trial ") else handles.appended().get(str(path))
        if start is None and self._ask({"type": "compare", **named, "digest": _digest(path)})["is_same"]:
            return
        offset, chunk = 0, {"last": False}
        while not chunk["last"]:
            chunk = _chunk(path, (start or 0) + offset)
            self._ask({"type": "put", **named, "appends": start is not None, "chunk": {**chunk, "offset": offset}})
            offset += chunk["size"]
        if start is not None:
            handles.appended()[str(path)] = start + offset

    def fetch(self, trial: str, folder: str) -> None:
        root = f"trial {trial}"
        for name, digest in self._ask({"type": "list", "root": root})["files"].items():
            offset, is_whole = 0, _digest(transfer.inside(Path(folder), name)) == digest
            while not is_whole:
                chunk = self._ask({"type": "get", "root": root, "name": name, "offset": offset})
                is_whole = bool(_store(Path(folder), name, {**chunk, "offset": offset}))
                offset += chunk["size"]
