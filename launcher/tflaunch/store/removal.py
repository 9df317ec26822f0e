"""Deleting tflaunch's own files from a run's folder and a folder of checkpoints.

A file is ours only by its name and place, since a script may write anywhere in its `TFLAUNCH_RUN_DIR`, also in `logs`
and `checkpoints`. No link is followed.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch.store import checkpoints, ownership
from tflaunch.store.checkpoints import Position
from tflaunch.store.paths import RunPaths
from tflaunch.store.workspace import Workspace

_LOG = re.compile(r"(supervisor|agent-.+|pod-.+)\.log|attempt-[0-9]+/rank-[0-9]+\.log")
_IN_CHECKPOINT = re.compile(rf"{re.escape(checkpoints.MANIFEST)}|[0-9a-f]{{64}}|spool")
_PART = re.compile(r"\.tflaunch-[0-9]+\.part")  # of a file that a killed supervisor was receiving


@dataclass
class Removal:
    """Counts the bytes that it frees. A file that cannot be deleted is an OSError."""

    freed: int = 0
    kept: list[Path] = field(default_factory=list)  # the folders that remain, with the user's files

    def of_checkpoints(self, folder: Path) -> None:
        for entry in _entries(folder):
            is_ours = Position.parse(entry.name) or entry.name.startswith((checkpoints.PARTIAL, checkpoints.OUTGOING))
            if is_ours and _is_folder(entry):
                for file in sorted(_entries(entry), key=lambda file: file.name != checkpoints.MANIFEST):
                    if _IN_CHECKPOINT.fullmatch(file.name) or _PART.fullmatch(file.name):
                        self.of_file(file)
                _drop_if_empty(entry)
            elif re.fullmatch(re.escape(checkpoints.VOID) + "[0-9]+", entry.name):
                self.of_file(entry)

    def of_run(self, paths: RunPaths, *, of_worker: bool = False) -> None:
        """The journal and the settings go last, so that a run that is only half deleted can still be found."""
        if _is_folder(paths.checkpoints):
            self.of_checkpoints(paths.checkpoints)
            if of_worker:
                self.of_file(paths.checkpoints / ownership.WORKER_RECORD)
        if _is_folder(paths.workspace) and _is_folder(paths.internal):
            self.freed += Workspace(paths).discard()
        for file in list(files_in(paths.logs)):
            if _LOG.fullmatch(str(file.relative_to(paths.logs))):
                self.of_file(file)
        for file in [file for file in files_in(paths.root) if _PART.fullmatch(file.name)]:
            self.of_file(file)
        for file in sorted(files_in(paths.internal), key=lambda file: file == paths.config):
            self.of_file(file)
        self.of_file(paths.journal)
        for folder in (paths.internal, paths.logs, paths.checkpoints, paths.workspace, paths.outputs):
            _drop_empty_tree(folder)
        self._drop_own_links(paths)
        self.close(paths.root)

    def _drop_own_links(self, paths: RunPaths) -> None:
        """`outputs` and the working folder lead to each other. Such a link stays while a kept file is behind it."""
        root = Path(os.path.realpath(paths.root))
        for link in filter(os.path.islink, [*files_in(paths.workspace), paths.outputs]):
            target = Path(os.path.realpath(link))
            is_ours = link == paths.outputs and target.is_relative_to(root / paths.workspace.name)
            if (is_ours or target == root / paths.outputs.name) and not target.exists():
                self.of_file(link)
        _drop_empty_tree(paths.workspace)

    def of_file(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR((found := path.lstat()).st_mode):
                path.unlink()
                self.freed += found.st_size * (found.st_nlink == 1)

    def close(self, folder: Path) -> None:
        _drop_if_empty(folder)
        self.kept += [folder] * bool(_entries(folder))


def files_in(folder: Path) -> Iterator[Path]:
    """All below it that is not a folder, links included. Nothing if it is a link itself."""
    for parent, folders, files in os.walk(folder) if _is_folder(folder) else ():
        yield from (Path(parent, name) for name in files)
        yield from filter(os.path.islink, (Path(parent, name) for name in folders))


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _entries(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(folder.iterdir())
    return []


def _drop_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _drop_empty_tree(folder: Path) -> None:
    for parent, _, _ in os.walk(folder, topdown=False) if _is_folder(folder) else ():
        _drop_if_empty(Path(parent))
