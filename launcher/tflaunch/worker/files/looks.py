"""The few looks at a file that need help. All others go straight to the disk, so these must tell them apart quickly."""

import errno
import os
from dataclasses import dataclass, field
from typing import Any

from tflaunch.worker.core.frames import call_site
from tflaunch.worker.core.runtime import per_run
from tflaunch.worker.files import handles, names, places
from tflaunch.worker.files.board import board, inside
from tflaunch.worker.files.history import history

REMEMBERED = 16  # missing paths

_hidden: set[str] = set()  # the last parts of the paths that `history` may call free


@dataclass
class _Misses:
    last: Any = None
    sites: dict[str, tuple[str, bool]] = field(default_factory=dict)  # by path: the line, and whether it is in a loop


_misses = per_run(_Misses)


def begin() -> None:
    _hidden.update(history().sought_names)


def stat(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    if (handles.watched or _hidden) and isinstance(path, str | bytes | os.PathLike) and kwargs.get("dir_fd") is None:
        name = os.fsdecode(path).rstrip(os.sep).rpartition(os.sep)[2]
        if name in handles.watched:
            path = handles.own_version(path, to_read=False) or path
        if name in _hidden and not inside.get() and history().was_free(call_site(), names.local_path(path) or ""):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    try:
        return original(path, *args, **kwargs)
    except FileNotFoundError:
        if not inside.get():
            _note_miss(path)
        raise


def _note_miss(given: Any) -> None:
    misses = _misses()
    if given == misses.last:
        board().polls += 1
    elif path := names.local_path(given):
        misses.last, misses.sites[path] = given, (call_site(), places.is_in_a_loop())
        if len(misses.sites) > REMEMBERED:
            misses.sites.pop(next(iter(misses.sites.copy())), None)


def note_taken(path: str) -> None:
    """If a loop has found this folder's name free, as one does that seeks the next free number, it must do so again."""
    site, is_in_a_loop = _misses().sites.pop(path, ("", False))
    if is_in_a_loop:
        history().note("sought", site, path, of=path)
