"""The files that Keras writes while it trains: kept with each checkpoint, and put back as they were on a resume.

That makes a log show each epoch once, and gives the best model back to a host that never had it or a script that
wipes its output folder when it starts. A file is stored in chunks, so a growing log adds only its end.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from tflaunch.store import checkpoints
from tflaunch.store.files import append_record, read_records, write_atomically
from tflaunch.wire import reports
from tflaunch.worker.checkpoint import appended_logs, void_files
from tflaunch.worker.checkpoint.catalog import fetch
from tflaunch.worker.checkpoint.content import FitContent, Saved
from tflaunch.worker.core import collectives
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import aside, opening

CHUNK = 2**22


@dataclass
class Captured:
    """A file as it was when a checkpoint began."""

    path: str
    fd: int  # or -1 if the last checkpoint has it
    stat: os.stat_result
    grows: bool

    def release(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)


class Artifacts:
    def __init__(self) -> None:
        self.flushers: set[Callable[[], None]] = {opening.flush_texts}  # called before each checkpoint
        self._tracked: dict[str, str] = {}  # path to kind: "model", "csv" or "events"
        self._announced: set[str] = set()
        self._stored: dict[str, tuple[tuple[int, int], int, list[str]]] = {}  # path to identity, size and chunks
        self._fit = 0  # the latest call to have begun

    def track(self, path: str, kind: str, fit: int | None = None) -> None:
        """Keep a file with each checkpoint.

        For a log, also note where this attempt begins to write: it may fail before any checkpoint covers that.
        """
        path = os.path.realpath(path)
        self._tracked[path] = kind
        if kind == "model":
            void_files.note_model(self._fit, path)
        else:
            size = os.path.getsize(path) if kind == "csv" and os.path.exists(path) else 0
            append_record(_ledger(), {"path": path, "kind": kind, "size": size, "fit": fit, "attempt": run.attempt})
            if kind == "csv" and fit is not None:
                void_files.note_log(fit, path, size)

    def announce(self, path: str) -> None:
        """Name a file in the closing summary."""
        if run.is_chief and path not in self._announced:
            self._announced.add(path)
            run.reporter.send(reports.File(type="file", path=path))

    def hand_out(self) -> None:
        """Give every host the chief's CSV logs and models, which the script may read once `fit` returns."""
        written = [path for path, kind in self._tracked.items() if run.is_chief and kind != "events"]
        # Each host writes its own copy of a model, with other bytes, so only a missing one is sent.
        own = {
            run.portable(path): _chunk_names(path) if self._tracked[path] == "csv" else None
            for path in filter(os.path.isfile, written)
        }
        files = collectives.share(own)[0]
        if not files or run.world == 1:
            return
        lacking = [name for name, chunks in files.items() if _lacks(run.located(name), chunks)]
        for name in sorted({name for names in collectives.share(lacking) for name in names}):
            data = collectives.broadcast(Path(run.located(name)).read_bytes() if run.is_chief else b"")
            if name in lacking:
                chunks = [checkpoints.digest([data[at : at + CHUNK]]) for at in range(0, len(data), CHUNK)]
                _replace(run.located(name), data, chunks)

    def appended_rows(self) -> dict[str, list[int]]:
        """For a checkpoint: which rows of each appended log are this run's."""
        return {run.portable(path): rows for path, rows in appended_logs.written().items() if path in self._tracked}

    def begin_fit(self, fit: int, saved: Saved[Any] | None, appended: Iterable[str] = ()) -> None:
        """Put the files back as the checkpoint has them. `appended` are the logs to which this call appends."""
        self._fit = fit
        for path in [path for path, kind in self._tracked.items() if kind != "events"]:
            del self._tracked[path]
        appended = set(map(os.path.realpath, appended))
        if run.is_chief:
            self._undo_unsaved_logs(fit, {run.located(name) for name in saved.files} if saved else set(), appended)
        if saved:
            noted = saved.content.rows if isinstance(saved.content, FitContent) else {}
            rows = {run.located(name): rows for name, rows in noted.items()}
            for path in appended | rows.keys():
                appended_logs.adopt(path, rows.get(path, appended_logs.written().get(path, [])))
            for name, chunks in saved.files.items():
                self._restore(saved, run.located(name), chunks)

    def _undo_unsaved_logs(self, fit: int, saved_paths: set[str], appended: set[str]) -> None:
        for entry in reversed(list(read_records(_ledger()))):
            path = entry["path"]
            if entry["attempt"] == run.attempt or path in saved_paths or path in self._tracked:
                continue
            with suppress(OSError):
                if entry["kind"] == "events":
                    os.unlink(path)
                elif entry["fit"] == fit and path in appended and os.path.getsize(path) > entry["size"]:
                    appended.remove(path)
                    appended_logs.undo(path, fit, entry["size"])

    def _restore(self, saved: Saved[Any], path: str, chunks: list[str]) -> None:
        kind = "events" if ".tfevents." in path else "model" if path.endswith((".keras", ".h5")) else "csv"
        stale = (run.is_chief or kind != "events") and _chunk_names(path) != chunks
        if any(collectives.share(stale)):
            data = b"".join(fetch(saved.position, chunk, stale) or b"" for chunk in chunks)
            if stale:
                _replace(path, data, chunks)
            collectives.share(None)  # nobody may open it while another replaces it
        self._tracked[path] = kind
        if kind == "model":
            void_files.note_model(self._fit, path)
            self.announce(path)

    def capture(self) -> list[Captured]:
        """Pin each file by a descriptor and a size: models are replaced whole, and logs only grow."""
        for flush in self.flushers:
            flush()
        captured = []
        for path, kind in list(self._tracked.items()):
            try:
                stat = os.stat(path)
            except OSError:
                del self._tracked[path]
                continue
            if os.path.isfile(path):
                unchanged = self._stored.get(path, ())[:2] == ((stat.st_ino, stat.st_mtime_ns), stat.st_size)
                with suppress(OSError):
                    fd = -1 if unchanged else os.open(path, os.O_RDONLY)
                    captured.append(Captured(path, fd, stat, kind == "events"))
        return captured

    def store(self, captured: list[Captured], draft: checkpoints.Draft) -> dict[str, Any]:
        files = {}
        for file in captured:
            identity, size = (file.stat.st_ino, file.stat.st_mtime_ns), file.stat.st_size
            old_identity, old_size, old_chunks = self._stored.get(file.path, ((0, 0), 0, []))
            if (old_identity, old_size) != (identity, size):
                old_chunks = old_chunks[: old_size // CHUNK] if file.grows and old_identity[0] == identity[0] else []
            chunks = list(takewhile(draft.reuse, old_chunks))
            if len(chunks) * CHUNK < size:
                file.fd = file.fd if file.fd >= 0 else os.open(file.path, os.O_RDONLY)
                chunks = chunks + [draft.add([chunk]) for chunk in _chunks(file.fd, len(chunks) * CHUNK, size)]
            self._stored[file.path] = identity, size, chunks
            files[run.portable(file.path)] = chunks
        return files


artifacts = per_run(Artifacts)


def _ledger() -> Path:
    return run.paths.internal / "logs-begun.jsonl"


def _lacks(path: str, chunks: list[str] | None) -> bool:
    return _chunk_names(path) != chunks if chunks else not os.path.exists(path)


def _replace(path: str, data: bytes, chunks: list[str]) -> None:
    with aside.one_at_a_time():
        if path in appended_logs.written():
            appended_logs.restore(path, data)
        elif _chunk_names(path) != chunks:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(Path(path), data, 0o666)


def _chunks(fd: int, start: int, size: int) -> Iterator[bytes]:
    return (os.pread(fd, min(CHUNK, size - offset), offset) for offset in range(start, size, CHUNK))


def _chunk_names(path: str) -> list[str] | None:
    with suppress(OSError), open(path, "rb") as file:
        return [checkpoints.digest([chunk]) for chunk in _chunks(file.fileno(), 0, os.fstat(file.fileno()).st_size)]
    return None
