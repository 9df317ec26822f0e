"""Python's own functions for files, inside the view. Each takes the original first, and keeps its keywords."""

import errno
import os
import posix
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tflaunch.worker.files.view import Place, error, view

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


@contextmanager
def naming(*paths: Any) -> Iterator[None]:
    """Have errors name the script's paths."""
    try:
        yield
    except OSError as failure:
        for attribute, path in zip(("filename", "filename2"), paths, strict=False):
            setattr(failure, attribute, path if isinstance(path, int) else os.fspath(path))
        raise


@contextmanager
def opening(path: Any, flags: int, dir_fd: int | None = None) -> Iterator[str]:
    """The path to open in place of the script's."""
    is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    follow = not (is_exclusive or flags & os.O_NOFOLLOW)
    place = view().find(path, dir_fd, follow)
    changes = stat.S_ISREG(place.mode) and flags & _WRITES and not is_exclusive if place.mode else flags & os.O_CREAT
    if not changes or not place.parent:
        yield place.at
        return
    with view().changing():
        place = view().find(path, dir_fd, follow)
        if place.mode and not posix.access(place.at, os.W_OK):
            raise error(errno.EACCES)
        yield view().own_file(place, empty=bool(flags & os.O_TRUNC))
        view().lend(place)


def open_descriptor(original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    with naming(path), opening(path, flags, dir_fd) as location:
        return original(location, flags, mode)


def open_file(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Through an opener, so that the file keeps the script's name for it. The script's own opener calls `os.open`."""
    if len(args) < 7 and not kwargs.get("opener"):
        kwargs["opener"] = lambda path, flags: open_descriptor(posix.open, path, flags, 0o666)
    return original(file, *args, **kwargs)


def read(original: Any, path: Any, *args: Any, dir_fd: int | None = None, follow: bool = True, **kwargs: Any) -> Any:
    if isinstance(path, int):
        return original(path, *args, **kwargs)
    with naming(path):
        return original(view().find(path, dir_fd, follow and kwargs.get("follow_symlinks", True)).at, *args, **kwargs)


def read_link(original: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    return _like(path, read(original, path, dir_fd=dir_fd, follow=False))


def access(original: Any, path: Any, *args: Any, **kwargs: Any) -> bool:
    try:
        return read(original, path, *args, **kwargs)
    except OSError:
        return False


def working_folder(original: Any) -> Any:
    return _like(folder := original(), view().as_seen(os.fsdecode(folder)))


def _like(model: Any, text: str) -> Any:
    return os.fsencode(text) if not isinstance(model, int) and isinstance(os.fspath(model), bytes) else text


def change(original: Any, path: Any, *args: Any, dir_fd: int | None = None, follow: bool = True, **kwargs: Any) -> None:
    """For a function that changes a file's mode, owner, times or attributes. Real folders and links keep theirs."""
    if isinstance(path, int):
        original(path, *args, **kwargs)
        return
    with naming(path), view().changing():
        place = view().find(path, dir_fd, follow and kwargs.get("follow_symlinks", True)).existing()
        if place.is_own or stat.S_ISREG(place.mode):
            original(view().own_file(place), *args, **kwargs)


def truncate(original: Any, path: Any, length: int) -> None:
    if isinstance(path, int):
        original(path, length)
        return
    with naming(path), opening(path, os.O_WRONLY | (0 if length else os.O_TRUNC)) as location:
        original(location, length)


def make(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
    with naming(path), view().changing():
        if (place := view().find(path, dir_fd, follow=False)).mode:
            raise error(errno.EEXIST)
        original(view().own_name(place), *args, **kwargs)
        view().lend(place)


def symlink(original: Any, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
    with naming(src, dst):
        make(lambda location: original(src, location), dst, dir_fd=dir_fd)


def link(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **kwargs: Any) -> None:
    with naming(src, dst), view().changing():
        source = view().find(src, src_dir_fd, kwargs.get("follow_symlinks", True)).existing()
        if not (source.is_own or stat.S_ISREG(source.mode)):
            raise error(errno.EPERM)
        make(lambda location: original(view().own_file(source), location, **kwargs), dst, dir_fd=dst_dir_fd)


def remove(original: Any, path: Any, *, dir_fd: int | None = None) -> None:
    with naming(path), view().changing():
        if (place := view().find(path, dir_fd, follow=False).existing()).is_folder:
            original(place.at)  # for this system's error
        _take_away(original, place)


def remove_folder(original: Any, path: Any, *, dir_fd: int | None = None) -> None:
    with naming(path), view().changing():
        if not (place := view().find(path, dir_fd, follow=False).existing()).is_folder:
            raise error(errno.ENOTDIR)
        if os.fsdecode(path) == ".":
            raise error(errno.EINVAL)
        if view().children(place):
            raise error(errno.ENOTEMPTY)
        _take_away(original if place.is_own else lambda own: posix.rename(own, view().spare()), place)


def _take_away(delete: Callable[[str], object], place: Place) -> None:
    view().own_name(place)
    view().hide(place)
    if posix.access(place.own, os.F_OK, follow_symlinks=False):
        delete(place.own)


def rename(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    with naming(src, dst), view().changing():
        source, target = view().find(src, src_dir_fd, follow=False), view().find(dst, dst_dir_fd, follow=False)
        if source.existing().path == target.path:
            return
        if target.path.startswith(f"{source.path}/"):
            raise error(errno.EINVAL)
        if source.path.startswith(f"{target.path}/"):
            raise error(errno.ENOTEMPTY)
        if target.mode and source.is_folder != target.is_folder:
            raise error(errno.ENOTDIR if source.is_folder else errno.EISDIR)
        origin, destination = view().own_name(source), view().own_name(target)
        if target.is_folder:
            remove_folder(posix.rmdir, target.path)
        view().borrow(source)
        original(origin, destination)
        view().hide(source)
        view().lend(target)


def list_names(original: Any, path: Any = None) -> list[Any]:
    return [entry.name for entry in scan(original, path)]


def scan(original: Any, path: Any = None) -> "Listing":
    path = "." if path is None else path
    with naming(path):
        children = view().children(view().find(path))
    folder = "" if isinstance(path, int) else os.fspath(path)
    return Listing(Entry(folder, _like(path, name), place) for name, place in children.items())


class Entry:
    """As `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, folder: Any, name: Any, place: Place) -> None:
        self.name, self.path, self._place = name, os.path.join(folder, name), place

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return read(posix.stat, self._place.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat().st_mode if follow and self.is_symlink() else self._place.mode
        except FileNotFoundError:
            return 0

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._place.mode)

    def is_junction(self) -> bool:
        return False


class Listing(Iterator[Entry]):
    def __init__(self, entries: Iterator[Entry]) -> None:
        self._entries = entries

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def close_temporary(original: Any, self: Any) -> None:
    original(self, unlink=lambda path: remove(posix.unlink, path))
