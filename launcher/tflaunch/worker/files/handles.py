"""Files that stay open for writing. One worker opens the file, and each other gets a stand-in that nobody keeps."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import aliases, lockstep, names, stamps
from tflaunch.worker.files.board import Claim, board, inside
from tflaunch.worker.files.history import history
from tflaunch.worker.files.lockstep import Change

LARGE = 2**26  # bytes from which a file is not copied to make a stand-in
_BESIDE = ("-wal", "-journal")  # parts of a SQLite database

watched: set[str] = set()  # the last parts of the paths that have a stand-in, to tell quickly that most have none


@dataclass
class _StandIn:
    path: str
    gap: int = 0  # bytes at its start that are only in the real file, until somebody reads them
    users: int = 0


_stand_ins = per_run(dict[str, _StandIn])
appended = per_run(dict[str, int])  # for each log of a searcher, where the lines begin that the chief does not have


class Handle:
    """An open file of any library's. The change is of the kind "create", "append" or "update"."""

    def __init__(self, change: Change, opener: Callable[[str | None], Any]) -> None:
        """`opener` opens the path that it is given in place of the script's, or else the script's own."""
        self._change, self._stand_in, self._is_open, self._pid = change, None, False, os.getpid()
        is_lowest = run.rank < min(board().peers, default=run.world)
        copy = None if is_lowest or change.kind != "update" else self._make_stand_in(0)  # before the file changes

        def perform() -> int:
            self.file = opener(None)
            note_written(change, is_log=change.kind == "append")
            return os.path.getsize(self.path) if change.kind == "append" else 0

        def is_still_open(claim: Claim) -> bool:
            """The chief's lines must not be lost because it came late, nor anyone's because it has begun again."""
            return (is_lowest or claim.rank == run.rank) and change.is_ordered and not claim.is_closed

        try:
            size = lockstep.once(change, perform, overrule=is_still_open, usual=0)
            if run.is_searcher and change.kind == "append":
                appended().setdefault(os.path.realpath(self.path), size)
            elif run.is_searcher:
                appended().pop(os.path.realpath(self.path), None)
            if not change.is_mine:
                self._stand_in = _stand_ins()[self.path] = copy or self._make_stand_in(size)
                self._stand_in.users += 1
                board().held.add(change.key)
                watched.add(os.path.basename(self.path))
                with inside.set(True):
                    self.file = opener(self._stand_in.path)
        finally:
            if copy and not copy.users:
                _discard(copy)
        self._is_open = True

    @property
    def path(self) -> str:
        return self._change.paths[-1]

    @property
    def is_real(self) -> bool:
        return self._change.is_mine

    def _make_stand_in(self, size: int) -> _StandIn:
        if held := _stand_ins().get(self.path):
            held.gap *= self._change.kind != "create"
            return _filled(self.path, held) if self._change.kind == "update" else held
        with inside.set(True):
            made = _StandIn(os.path.join(tempfile.mkdtemp(dir=run.scratch), os.path.basename(self.path)), size)
            for ending in ("", *_BESIDE) if self._change.kind == "update" else ():
                with suppress(OSError):
                    shutil.copyfile(self.path + ending, made.path + ending)
            if size:
                with open(made.path, "wb") as file:
                    file.truncate(size)
        return made

    def closed(self) -> None:
        """Call once the file is closed, from any thread or from the garbage collector."""
        was_open, self._is_open = self._is_open, False
        if not was_open or not self._change.key or self._pid != os.getpid() or run.rank in board().ended:
            return
        if not self._stand_in:
            post = board().post_later if inside.get() else board().post
            post("closed", self._change.key, is_local=not self._change.is_ordered)
            return
        self._stand_in.users -= 1
        if not self._stand_in.users:
            if _stand_ins().get(self.path) is self._stand_in:
                del _stand_ins()[self.path]
                _rewatch()
            _discard(self._stand_in)
        if not inside.get():
            lockstep.wait_until_closed(self._change)
        board().held.discard(self._change.key)


def is_large(path: Any) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > LARGE


def _discard(stand_in: _StandIn) -> None:
    with inside.set(True):
        shutil.rmtree(os.path.dirname(stand_in.path), ignore_errors=True)


def _rewatch() -> None:
    watched.intersection_update(map(os.path.basename, list(_stand_ins())))


def _filled(path: str, stand_in: _StandIn) -> _StandIn:
    gap, stand_in.gap = stand_in.gap, 0
    if gap:
        with inside.set(True), suppress(OSError), open(path, "rb") as real, open(stand_in.path, "r+b") as own:
            while gap and (data := real.read(min(gap, 2**20))):
                gap -= own.write(data)
    return stand_in


def may_be_held(given: Any) -> bool:
    return str(given).rpartition(os.sep)[2] in watched or isinstance(given, bytes | os.DirEntry)


def own_version(given: Any, *, to_read: bool) -> str | None:
    """The stand-in of a file that this worker holds open. The real one has more in it, or less."""
    if inside.get() or not (path := names.local_path(given)) or not (held := _stand_ins().get(aliases.followed(path))):
        return None
    if to_read and held.gap > LARGE:
        return None
    return (_filled(path, held) if to_read else held).path


def let_go(changed: str, *, below: bool = True) -> None:
    """The path is now another file than the one that is open."""
    for path in [path for path in list(_stand_ins()) if path == changed or (below and names.is_within(path, changed))]:
        del _stand_ins()[path]
    _rewatch()


def note_written(change: Change, *, is_log: bool = False) -> None:
    """Tell later attempts what they must know of a path that this worker has written."""
    path = change.paths[-1]
    if run.progress.expects_a_step():
        history().note_write(path, is_log=is_log)
    elif change.is_ordered:
        history().note_output(path)
        stamps.note_use(path)
        named = path if change.kind == "make" else os.path.basename(path)  # or the folder's name has settled it
        if names.without_clock(named) != named:
            history().note_name(change.site, path)


def beside(path: Any, write: Callable[[Any], Any]) -> Any:
    """Run a save on every worker, as one must that reads distributed variables, and keep one copy."""
    if not (change := lockstep.begin("create", path)):
        return write(path)
    handle = Handle(change, lambda stand_in: stand_in or path)
    try:
        with inside.set(True):
            return write(handle.file)
    finally:
        handle.closed()
