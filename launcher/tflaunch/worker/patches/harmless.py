"""Keeping the trials of `verify`, which runs the script several times, from removing or replacing the user's files.

It goes by the file and not by the caller: whoever asks, and however the arguments are given, the call is skipped unless
all that it would destroy was made in this trial.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflaunch.worker.core.frames import caller, is_user_file
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.side_effects import local_path, stand_in

_STAMP_LAG = 0.05  # seconds: files are stamped by a coarser clock
_is_allowed = Local(False)


def _paths(function: Any, count: int, args: Any, kwargs: Any) -> list[Path]:
    """The first arguments, by position or by name."""
    given = args if len(args) >= count else list(inspect.signature(function).bind(*args, **kwargs).arguments.values())
    return [Path(os.fsdecode(path)) for path in given[:count] if not isinstance(path, int)]


def destroy(count: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that destroys its first `count` arguments."""
    if _is_allowed.get():
        return original(*args, **kwargs)
    paths = _paths(original, count, args, kwargs)
    if any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")) or not _may_go(paths):
        return paths[-1] if count == 2 else None
    with _is_allowed.set(True):
        return original(*args, **kwargs)


def _may_go(paths: list[Path]) -> bool:
    """Whether these may be destroyed. The script may have only appended to a file that looks new, so it may only give
    one a free name, as the end of a safe download does. Libraries may also clear their own temporary files away.
    """
    if all(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(run.paths.root)) for path in paths):
        return True
    is_users = is_user_file(caller("pathlib", "os", "shutil", "tensorflow").f_code.co_filename)
    if is_users and (len(paths) == 1 or os.path.lexists(paths[1])):
        return False
    return all(changed >= run.began - _STAMP_LAG for path in paths for changed in _change_times(path))


def _change_times(path: Path) -> Iterator[float]:
    tree = () if path.is_symlink() else os.walk(path)  # `Path.rglob` raises if another worker clears a folder meanwhile
    for inner in [path, *(Path(folder, name) for folder, names, files in tree for name in names + files)]:
        with suppress(FileNotFoundError):
            yield inner.lstat().st_ctime


def make_folder(original: Any, /, *args: Any, **kwargs: Any) -> None:
    """Make a folder unless it is there, since the script believes that it has cleared it away."""
    is_users = is_user_file(caller("pathlib").f_code.co_filename)
    if not (is_users and os.path.lexists(_paths(original, 1, args, kwargs)[0])):
        original(*args, **kwargs)


def log_nowhere(original: Any, self: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
    original(self, os.devnull, *args, **kwargs)


def back_up_aside(original: Any, self: Any, backup_dir: Any, *args: Any, **kwargs: Any) -> None:
    original(self, stand_in(backup_dir), *args, **kwargs)


def load(position: int, original: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that reads its argument at `position`, which this trial may have written aside."""
    if len(args) > position and (path := local_path(args[position])) and os.path.exists(stand_in(path)):
        args = (*args[:position], stand_in(path), *args[position + 1 :])
    return original(*args, **kwargs)
