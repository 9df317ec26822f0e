"""The copy-on-write view in which a trial of `verify` sees its own changes, and leaves the user's files as they are.

A private tree in the run's folder mirrors the real one from `/` down, as far as the trial has changed it. Its entries win.

- A folder there that holds `HIDDEN` lets the real folder show through, but for the names that are listed in `HIDDEN`.
- A link there whose target starts with `_BORROWED` stands for a real file, which was renamed and need not be copied.
- A name that is free on the real disk is lent a link into the tree, for subprocesses and for libraries in C. The
  launcher takes those away after the trial.

It calls `posix` and not `os`, whose functions lead here.
"""

import errno
import fcntl
import io
import os
import posix
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tflaunch.store.paths import RunPaths
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import per_run, run

HIDDEN = ".tflaunch-view"  # no listing shows this name
_BORROWED = "/./././."
_DEVICES = ("/dev", "/proc", "/sys")
_MOST_LINKS = 40
_has_lock = Local(False)


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _folder_of(fd: int) -> str:
    if not stat.S_ISDIR(posix.fstat(fd).st_mode):
        raise error(errno.ENOTDIR)
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return posix.readlink(f"/proc/self/fd/{fd}")


def _real_folder(path: str) -> str:
    fd = posix.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return _folder_of(fd)
    finally:
        posix.close(fd)


@dataclass(frozen=True, slots=True)
class Place:
    """What the view has at a path."""

    path: str  # absolute, and without links
    own: str  # where the trial's own version is, or would be
    at: str  # where it is read
    mode: int  # 0 if there is nothing
    parent: "Place | None"

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_own(self) -> bool:
        return self.at == self.own

    def existing(self) -> "Place":
        if not self.mode:
            raise error(errno.ENOENT)
        return self


class View:
    def __init__(self, paths: RunPaths) -> None:
        self._run = _real_folder(str(paths.root))
        self._internal = f"{paths.internal}/"
        self.folder = f"{self._run}/{paths.internal.name}/{HIDDEN}"
        self.tree = f"{self.folder}/tree"
        self._top = Place("/", self.tree, "/", stat.S_IFDIR, None)
        for folder in (self.folder, self.tree, f"{self.tree}/{HIDDEN}"):
            with suppress(FileExistsError):
                posix.mkdir(folder)

    def as_seen(self, path: str) -> str:
        """The script's name for a path that may lie in the private tree."""
        return path[len(self.tree) :] if path.startswith(f"{self.tree}/") else path

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        """As the kernel would look a path up. Only its last name may be missing."""
        if not (text := self.as_seen(_folder_of(path) if isinstance(path, int) else os.fsdecode(path))):
            raise error(errno.ENOENT)
        if not text.startswith("/"):
            text = os.path.join(self.as_seen(posix.getcwd() if dir_fd is None else _folder_of(dir_fd)), text)
        if text.startswith(self._internal) and "/.." not in text:
            return Place(text, text, text, _mode(text), None)
        place, pending, links = self._top, text.rstrip("/").split("/")[::-1], 0
        while pending:
            if not place.existing().is_folder:
                raise error(errno.ENOTDIR)
            if (name := pending.pop()) in ("", ".", ".."):
                place = (place.parent or place) if name == ".." else place
                continue
            folder, place = place, self.child(place, name)
            if place.path in _DEVICES:
                text = os.path.join(place.path, *pending[::-1])
                return Place(text, text, text, _mode(text), None)
            if stat.S_ISLNK(place.mode) and (follow or pending):
                if (links := links + 1) > _MOST_LINKS:
                    raise error(errno.ELOOP)
                target = self.as_seen(posix.readlink(place.at))
                place = self._top if target.startswith("/") else folder
                pending += target.rstrip("/").split("/")[::-1]
        return place

    def child(self, folder: Place, name: str) -> Place:
        path = f"{folder.path.rstrip('/')}/{name}"
        own = path if path == self._run else f"{folder.own}/{name}"
        if mode := _mode(own):
            at = path if stat.S_ISDIR(mode) and posix.access(f"{own}/{HIDDEN}", os.F_OK) else own
            if stat.S_ISLNK(mode) and (target := posix.readlink(own)).startswith(_BORROWED):
                at = target.removeprefix(_BORROWED)
                mode = _mode(at)
            return Place(path, own, at, mode, folder)
        if not folder.is_own and not posix.access(f"{folder.own}/{HIDDEN}/{name}", os.F_OK):
            mode = _mode(path)
        if not mode or (stat.S_ISLNK(mode) and posix.readlink(path) == own):
            return Place(path, own, own, 0, folder)
        return Place(path, own, path, mode, folder)

    def children(self, folder: Place) -> dict[str, Place]:
        names = posix.listdir(folder.existing().at)
        if not folder.is_own and _mode(folder.own):
            names += posix.listdir(folder.own)
        places = {name: self.child(folder, name) for name in dict.fromkeys(names) if name != HIDDEN}
        return {name: place for name, place in places.items() if place.mode}

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around the finding and the changing of places. Those who only read take no lock."""
        if _has_lock.get():
            yield
            return
        fd = posix.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with _has_lock.set(True):
                fcntl.flock(fd, fcntl.LOCK_EX)
                yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile would keep the lock past close
            posix.close(fd)

    def spare(self) -> str:
        """A free path outside the tree."""
        return f"{self.folder}/{uuid.uuid4().hex}"

    def own_folder(self, folder: Place | None) -> None:
        if folder and not _mode(folder.own):
            self.own_folder(folder.parent)
            posix.mkdir(made := self.spare())
            posix.mkdir(f"{made}/{HIDDEN}")
            posix.rename(made, folder.own)

    def own_name(self, place: Place) -> str:
        """Prepare for a name to come or go, if the user's permissions allow that."""
        if place.parent and not posix.access(place.parent.at, os.W_OK):
            raise error(errno.EACCES)
        self.own_folder(place.parent)
        return place.own

    def own_file(self, place: Place, *, empty: bool = False) -> str:
        """A version of a file that may be changed in place."""
        if not place.mode:
            return self.own_name(place)
        if not place.is_own:
            self.own_folder(place.parent)
            with io.FileIO(made := self.spare(), "w") as raw, io.BufferedWriter(raw) as copy:
                if stat.S_ISREG(place.mode) and not empty:
                    with io.FileIO(place.at) as source:
                        shutil.copyfileobj(source, copy, 2**20)
            _copy_facts(place.at, made)
            posix.rename(made, place.own)
        return place.own

    def borrow(self, place: Place) -> None:
        """Make a file, or a folder with all that it holds, whole in the private tree, by links."""
        if not place.is_folder:
            self.own_folder(place.parent)
            if not _mode(place.own):
                posix.symlink(_BORROWED + place.at, place.own)
        elif not place.is_own:
            self.own_folder(place)
            for child in self.children(place).values():
                self.borrow(child)
            posix.rename(f"{place.own}/{HIDDEN}", self.spare())
            _copy_facts(place.at, place.own)

    def hide(self, place: Place) -> None:
        """Take away what the real disk has under this name."""
        if not place.parent or place.own == place.path:
            return
        with suppress(OSError):
            if posix.readlink(place.path) == place.own:
                posix.unlink(place.path)
        if _mode(marks := f"{place.parent.own}/{HIDDEN}") and _mode(place.path):
            io.FileIO(f"{marks}/{os.path.basename(place.path)}", "w").close()

    def lend(self, place: Place) -> None:
        """Let other programs find a new name, if it is free on the real disk."""
        folder = os.path.dirname(place.path)
        with suppress(OSError):
            if place.path != place.own and not _mode(place.path) and _real_folder(folder) == folder:
                self._note("lent", place.path)
                posix.symlink(place.own, place.path)

    def keep(self, place: Place) -> None:
        """Have the launcher give a new file, as it is now, to the user. Later changes go to a copy."""
        posix.rename(place.own, kept := self.spare())
        posix.symlink(_BORROWED + kept, place.own)
        self._note("kept", kept, place.path)

    def _note(self, record: str, *paths: str) -> None:
        with io.FileIO(f"{self.folder}/{record}", "a") as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in paths))


def _copy_facts(source: str, target: str) -> None:
    facts = posix.lstat(source)
    posix.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    posix.chmod(target, stat.S_IMODE(facts.st_mode))


view = per_run(lambda: View(run.paths))
