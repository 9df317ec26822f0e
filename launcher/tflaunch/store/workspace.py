"""A working folder of a run's own, for runs of one project that must not overwrite each other's files.

It mirrors the project under its whole path, so that `../data` is there too. Folders are real, since `os.walk` and `**`
do not enter a link. Small files are copies, and large ones are links, which a worker replaces with a copy before it
changes them. Closing takes away all that is still as it was put there, and leaves the rest as the run's `outputs`.
"""

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

from tflaunch.store.files import append_record, is_environment, locked, read_records
from tflaunch.store.paths import RunPaths

# A copy is safe even from a writer that tflaunch does not see, such as a subprocess. Sources are always copied.
COPIED_BYTES = 2**26
COPIED_FILES = 1000


class Workspace:
    def __init__(self, paths: RunPaths) -> None:
        self._paths, self._root = paths, os.path.realpath(paths.workspace)
        self._index = paths.internal / "copies.jsonl"
        self._bytes, self._files = COPIED_BYTES, COPIED_FILES

    def folder(self, project: str) -> str:
        return self._root + os.path.realpath(project)

    def open(self, project: str) -> None:
        """Mirror the project as it is now, around what the run has written before."""
        folder, outputs = Path(self.folder(project)), self._paths.outputs
        if folder.is_symlink():
            folder.unlink()
        if outputs.is_dir() and not outputs.is_symlink() and not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            outputs.rename(folder)
        self._prune()
        folder.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(outputs):
            outputs.symlink_to(os.path.relpath(folder, os.path.realpath(self._paths.root)))
        self._fill(os.path.realpath(project))
        for parent in Path(os.path.realpath(project)).parents:
            for entry in _entries(str(parent)):
                with suppress(FileExistsError):
                    os.symlink(entry.path, self._root + entry.path)

    def close(self, project: str) -> None:
        """A link stays in the working folder's place, since the script may have stored absolute paths."""
        folder, outputs = Path(self.folder(project)), self._paths.outputs
        if folder.is_symlink() or not outputs.is_symlink():
            return
        self._prune()
        folder.mkdir(parents=True, exist_ok=True)
        outputs.unlink()
        folder.rename(outputs)
        folder.symlink_to(os.path.relpath(os.path.realpath(outputs), folder.parent))

    def discard(self) -> int:
        """Take away all that is as it was put there, as when a run was killed before it closed. Returns the bytes."""
        return self._prune()

    def make_own(self, path: str, *, is_removed: bool = False) -> None:
        """Before a change to an absolute path, so that it cannot reach the project through one of our links."""
        *folders, name = path.split(os.sep)
        reached = os.sep
        for part, is_last in [*((one, False) for one in folders), (name, True)]:
            reached = os.path.normpath(os.path.join(reached, part))
            if self._is_our_link(reached) and not (is_last and is_removed and os.path.isfile(reached)):
                self._replace(reached)
            if not is_last:
                reached = os.path.realpath(reached)

    def is_as_given(self, path: str, copies: dict[str, list[int]]) -> bool:
        return self._is_our_link(path) or copies.get(path[len(self._root) :]) == _stamp(path)

    def copies(self) -> dict[str, list[int]]:
        return dict(read_records(self._index))

    def _is_our_link(self, path: str) -> bool:
        return path.startswith(self._root) and os.path.islink(path) and self._root + os.readlink(path) == path

    def _replace(self, link: str) -> None:
        with locked(self._paths.internal / "workspace-guard"):
            if not self._is_our_link(link):  # another worker was first
                return
            if os.path.isfile(source := os.readlink(link)):
                self._copy(source)
            elif os.path.isdir(source) and not self._holds_runs(source):
                os.unlink(link)
                os.mkdir(link)
                self._fill(source)

    def _holds_runs(self, folder: str) -> bool:
        return os.path.samefile(folder, self._paths.root.parent)

    def _fill(self, top: str) -> None:
        waiting = deque([top])
        while waiting:
            for entry in _entries(waiting.popleft()):
                with suppress(FileExistsError, FileNotFoundError):  # the run's own, or gone since the listing
                    if self._mirror(entry):
                        waiting.append(entry.path)

    def _mirror(self, entry: os.DirEntry[str]) -> bool:
        """True for a folder whose entries must follow."""
        target = self._root + entry.path
        if entry.name == "__pycache__":
            return False
        if entry.is_dir(follow_symlinks=False) and not self._is_linked_whole(entry.path):
            os.makedirs(target, exist_ok=True)
            return True
        size = entry.stat().st_size if entry.is_file() and os.access(entry, os.R_OK) else None
        if size is None or not (entry.name.endswith(".py") or (self._files > 0 and size <= self._bytes // 4)):
            os.symlink(entry.path, target)
        elif not os.path.lexists(target):
            self._bytes, self._files = self._bytes - size, self._files - 1
            self._copy(entry.path)
        return False

    def _is_linked_whole(self, folder: str) -> bool:
        return is_environment(folder) or os.path.basename(folder) == ".git" or self._holds_runs(folder)

    def _copy(self, source: str) -> None:
        """It is listed before it is in place, or a kill could leave it to pass for the run's own."""
        pending = str(self._paths.internal / f"copy-{os.getpid()}")
        shutil.copy2(source, pending)
        append_record(self._index, [source, _stamp(pending)])
        os.replace(pending, self._root + source)

    def _prune(self) -> int:
        copies, freed = self.copies(), 0
        for folder, folders, files in os.walk(self._root, topdown=False):
            for path in (os.path.join(folder, name) for name in (*folders, *files)):
                with suppress(OSError):
                    if self.is_as_given(path, copies):
                        size = os.lstat(path).st_size
                        os.unlink(path)
                        freed += size
                    elif os.path.isdir(path[len(self._root) :]):
                        os.rmdir(path)
        self._index.unlink(missing_ok=True)
        return freed


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as found:
        return sorted(found, key=lambda entry: entry.name)
    return []


def _stamp(path: str) -> list[int]:
    found = os.lstat(path)
    return [found.st_size, found.st_mtime_ns]
