"""Python's `open` and `os.open`."""

import io
import os
import shutil
import weakref
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import handles, lockstep, names, own_folder
from tflaunch.worker.files.board import inside
from tflaunch.worker.files.call import Call
from tflaunch.worker.files.handles import Handle, watched
from tflaunch.worker.files.history import history

_READING = ("rb", "r", "rt")

_texts = per_run(weakref.WeakSet[Any])
_descriptors = per_run(dict[int, Handle])


def open_file(original: Any, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    if mode in _READING and not (watched and handles.may_be_held(file)):
        return original(file, mode, *args, **kwargs)
    call = Call("file mode buffering encoding errors newline closefd opener", original, (file, mode, *args), kwargs)
    if isinstance(file, int):
        handle = _descriptors().pop(file, None) if call.get("closefd", True) else None
        return _following(call(), handle) if handle else call()
    if not isinstance(mode, str) or not isinstance(file, str | bytes | os.PathLike):
        return call()
    if not set(mode) & set("wxa+"):
        own = handles.own_version(file, to_read=True)
        return call(opener=partial(_open_instead, own)) if own else call()
    kind = "create" if set(mode) & set("wx") else "update" if "+" in mode else "append"
    if not (change := _begin(kind, file, is_new="x" in mode)):
        return call()
    goes_on = mode in ("w", "wt") and history().holds_skipped_work(change.paths[-1], logs_only=True)
    if goes_on:
        change.kind = "append"
        call.set("mode", "a")
    handle = Handle(change, lambda own: call(opener=partial(_open_instead, own)) if own else call())
    opened, handle.file = handle.file, None  # or the file would stay open when the script lets go of it
    if "b" not in mode:
        _texts().add(opened)
        _Log(opened.buffer.raw, handle, goes_on)
    return _following(opened, handle)


def _begin(kind: str, file: Any, *, is_new: bool) -> lockstep.Change | None:
    """None for a pipe or a device, and for a large file that is changed in place, which all workers then change."""
    own_folder.before_change(kind, file)
    if inside.get():
        return None
    if (
        not is_new
        and os.path.exists(file)
        and (not os.path.isfile(file) or (kind == "update" and handles.is_large(file)))
    ):
        return None
    return lockstep.begin(kind, file)


def _open_instead(path: str, _: Any, flags: int) -> int:
    with inside.set(True):
        return os.open(path, flags & ~os.O_EXCL | (os.O_CREAT if flags & os.O_ACCMODE else 0), 0o666)


def _following(opened: Any, handle: Handle) -> Any:
    """The layers of a file close the lowest by name, also when they are collected."""
    buffer = getattr(opened, "buffer", opened)
    raw = getattr(buffer, "raw", buffer)

    def close() -> None:
        vars(raw).pop("close", None)
        vars(raw).pop("write", None)
        try:
            raw.close()
        finally:
            handle.closed()

    raw.close = close
    return opened


class _Log:
    """Sees the writes to a text file, since one that training writes to is a log, which a recovery must go on with.

    The script then writes its first lines, such as a table's head, again. Those that are already there are dropped.
    """

    def __init__(self, raw: Any, handle: Handle, goes_on: bool) -> None:
        self._raw, self._handle = raw, handle
        self._repeated: int | None = 0 if goes_on else None
        self._opened_at = run.progress.step if run.progress.expects_a_step() else -1
        raw.write = self._write

    def _write(self, data: Any) -> Any:
        with inside.set(True):
            if self._handle.is_real and run.progress.step > self._opened_at:
                history().note_write(self._handle.path, is_log=True)
            dropped = 0 if self._repeated is None else self._drop(bytes(data), self._repeated)
        return dropped or io.FileIO.write(self._raw, data)

    def _drop(self, data: bytes, start: int) -> int:
        """How many bytes at the start of `data`, in whole lines, are in the file already."""
        old = b""
        with suppress(OSError), open(self._handle.path, "rb") as file:
            file.seek(start)
            old = file.read(len(data))
        self._repeated = start + len(data) if old == data else None
        pairs = zip(old.splitlines(keepends=True), data.splitlines(keepends=True), strict=False)
        return sum(len(line) for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def roll_over(original: Any, self: Any) -> None:
    """For a rotating log, which only the worker that holds the real file rotates."""
    if not handles.own_version(self.baseFilename, to_read=False):
        with inside.set(self.stream is not None):
            original(self)


def flush_texts() -> None:
    """Before a checkpoint: the lines of the steps that it covers will not be written again."""
    for file in list(_texts()):
        with suppress(OSError, ValueError, RuntimeError):
            file.flush()


def share_logs() -> None:
    """At the start of a search: the text files that are open for writing become logs, which all processes add to."""
    flush_texts()
    for file in [file for file in _texts() if not file.closed and file.mode in ("w", "wt")]:
        if path := names.local_path(file.name):
            with suppress(OSError), inside.set(True):
                is_own = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
                if is_own or handles.may_be_held(path):
                    with open(path, "ab") as end:
                        os.dup2(end.fileno(), file.fileno(), inheritable=False)
                        handles.appended()[os.path.realpath(path)] = end.tell()
    handles.let_go(os.sep)


def carry_over(path: str, other: str) -> None:
    """If the script holds this text file open, put its lines at the end of the other, and have it write on there."""
    for file in list(_texts()):
        if not file.closed and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            file.flush()
            with open(path, "rb") as lines, open(other, "ab") as end:
                shutil.copyfileobj(lines, end)
                os.dup2(end.fileno(), file.fileno(), inheritable=False)


def open_descriptor(original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if inside.get():
        return int(original(path, flags, *args, **kwargs))
    call = Call("path flags mode", original, (path, flags, *args), kwargs)
    is_plain = kwargs.get("dir_fd") is None and not flags & getattr(os, "O_DIRECTORY", 0)
    if not flags & (os.O_ACCMODE | os.O_CREAT) or not is_plain or not names.local_path(path):
        return int(call())
    is_append = flags & os.O_APPEND and flags & os.O_ACCMODE == os.O_WRONLY
    kind = "create" if flags & (os.O_TRUNC | os.O_EXCL) else "append" if is_append else "update"
    if not (change := _begin(kind, path, is_new=bool(flags & os.O_EXCL))):
        return int(call())
    handle = Handle(change, lambda own: _open_instead(own, path, flags | os.O_CREAT) if own else call())
    _descriptors()[handle.file] = handle
    return int(handle.file)


def close_descriptor(original: Any, fd: int) -> None:
    handle = _descriptors().pop(fd, None)
    original(fd)
    if handle:
        handle.closed()
