"""Under `verify`, which runs the script several times, nothing of the user's may be removed or replaced.

It goes by the file and not by the caller: whoever asks, and however the arguments are given, the call is skipped unless
all that it would destroy was made in this trial.
"""

from __future__ import annotations

import inspect
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tflaunch.worker.core.patching import after_import, caller, is_user_file, wrap
from tflaunch.worker.core.runtime import run

_began = 0.0
_thread = threading.local()


def install() -> None:
    global _began
    _began = time.time() - 0.05  # files are stamped by a coarser clock
    # Before Python 3.11, pathlib keeps its own references to the functions of `os`.
    for owner, names in {
        os: ("remove", "unlink", "rmdir", "truncate"),
        shutil: ("rmtree",),
        Path: ("unlink", "rmdir"),
    }.items():
        for name in names:
            _guard(owner, name, 1)
    for owner, names in {os: ("rename", "replace"), shutil: ("move",), Path: ("rename", "replace")}.items():
        for name in names:
            _guard(owner, name, 2)
    for owner, name in ((os, "mkdir"), (os, "makedirs"), (Path, "mkdir")):
        wrap(owner, name, _make_folder)
    after_import("tensorflow", _guard_tensorflow)


def _guard_tensorflow() -> None:
    """All of `tf.io.gfile` ends in these."""
    native = sys.modules["tensorflow.python.lib.io.file_io"]._pywrap_file_io
    for name, count in {"DeleteFile": 1, "DeleteRecursively": 1, "RenameFile": 2}.items():
        _guard(native, name, count)


def _guard(owner: Any, name: str, count: int) -> None:
    wrap(owner, name, partial(_destroy, count))


def _paths(function: Any, count: int, args: Any, kwargs: Any) -> list[Path]:
    """The first arguments, by position or by name."""
    given = args if len(args) >= count else list(inspect.signature(function).bind(*args, **kwargs).arguments.values())
    return [Path(os.fsdecode(path)) for path in given[:count] if not isinstance(path, int)]


def _destroy(count: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "is_allowed", False):
        return original(*args, **kwargs)
    paths = _paths(original, count, args, kwargs)
    if any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")) or not _may_go(paths):
        return paths[-1] if count == 2 else None
    _thread.is_allowed = True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.is_allowed = False


def _may_go(paths: list[Path]) -> bool:
    """The script may have only appended to a file that looks new, so it may no more than give one a free name, as the
    end of a safe download does. Libraries may also clear their own temporary files away.
    """
    if all(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(run.paths.root)) for path in paths):
        return True
    if is_user_file(caller("pathlib", "os", "shutil", "tensorflow").f_code.co_filename) and (
        len(paths) == 1 or os.path.lexists(paths[1])
    ):
        return False
    return all(changed >= _began for path in paths for changed in _change_times(path))


def _change_times(path: Path) -> Iterator[float]:
    for inner in [path, *(path.rglob("*") if path.is_dir() and not path.is_symlink() else ())]:
        with suppress(FileNotFoundError):
            yield inner.lstat().st_ctime


def _make_folder(original: Any, /, *args: Any, **kwargs: Any) -> None:
    """The script believes that it has cleared its output folder away."""
    is_users = is_user_file(caller("pathlib").f_code.co_filename)
    if not (is_users and os.path.lexists(_paths(original, 1, args, kwargs)[0])):
        original(*args, **kwargs)
