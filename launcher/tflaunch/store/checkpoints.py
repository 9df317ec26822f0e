"""Checkpoints on disk.

Each is a folder, named by its position, that holds `manifest.json` and blobs named by their SHA-256. It is written
under a hidden name and renamed into place, so a visible folder is whole. The name includes the attempt, so a worker
that outlives its attempt cannot replace a later one's work.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

FORMAT = 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-([0-9]+)-fit-([0-9]+)-attempt-([0-9]+)(-end)?")
PARTIAL = ".partial-"
_SPOOL = "spool"
VOID = ".void-fit-"
OUTGOING = ".outgoing-"
INTERVALS = 1.0, 600.0  # the shortest and the longest default, in seconds
# While nothing fails, checkpoints are to take under a hundredth of the time. What the chief can measure is only a part
# of their cost: the kernel writes in threads of its own, and TensorFlow copies a variable that a checkpoint still holds.
COST_FACTOR = 250
MIN_UPTIME = 30.0  # an early crash says little about the rest of a run


class Damaged(Exception):
    pass


class TooNew(Exception):
    pass


@dataclass(frozen=True, order=True)
class Position:
    step: int
    fit: int  # which of the script's calls to `fit`
    end: bool  # whether that call had trained its last step
    attempt: int

    @property
    def name(self) -> str:
        return f"step-{self.step:09d}-fit-{self.fit}-attempt-{self.attempt}" + ("-end" if self.end else "")

    @classmethod
    def parse(cls, name: str) -> Position | None:
        match = _NAME.fullmatch(name)
        return cls(int(match[1]), int(match[2]), bool(match[4]), int(match[3])) if match else None


def interval(cost: float, failures: int, seconds: float) -> float:
    """Once a run has failed, Young's formula balances the cost of checkpoints against the work that is done again."""
    wanted = COST_FACTOR * cost
    if failures:
        wanted = min(wanted, math.sqrt(2 * cost * max(MIN_UPTIME, seconds / failures)))
    return min(INTERVALS[1], max(INTERVALS[0], wanted))


def _all(folder: Path) -> list[Position]:
    return sorted(position for path in folder.glob("step-*") if (position := Position.parse(path.name)))


def mark_void(folder: Path, fits: Iterable[int]) -> None:
    """Say that these calls' steps may be wrong. A mark also covers a copy that is still on its way."""
    for fit in fits:
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / f"{VOID}{fit:d}").touch()


def void_fits(folder: Path) -> list[int]:
    numbers = (path.name.removeprefix(VOID) for path in folder.glob(VOID + "*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def holds_any(folder: Path) -> bool:
    """Void ones included."""
    return bool(_all(folder))


def scan(folder: Path) -> list[Position]:
    """Oldest first, and none that is void.

    When a `fit` trains on in a later attempt, what later calls made of its old result is void too.
    """
    valid, latest = [], 0
    for _, of_fit in itertools.groupby(sorted(_all(folder), key=lambda position: position.fit), lambda p: p.fit):
        kept = [position for position in of_fit if position.attempt >= latest]
        valid += kept
        latest = max([latest, *(position.attempt for position in kept)])
    void = void_fits(folder)
    return sorted(position for position in valid if position.fit not in void)


def digest(parts: Iterable[Any]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def _seal(content: dict[str, Any]) -> str:
    return digest([json.dumps(content, sort_keys=True).encode()])


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["sha256"] != _seal(manifest["content"]):
            raise Damaged("its manifest fails its checksum")
        if manifest["format"] > FORMAT:
            raise TooNew(f"{checkpoint} was written by a newer tflaunch. Upgrade tflaunch to resume from it.")
    except (OSError, ValueError, LookupError, TypeError):
        raise Damaged("its manifest cannot be read") from None
    return dict(manifest["content"])


def _blocks(file: IO[bytes]) -> Iterable[bytes]:
    return iter(lambda: file.read(2**20), b"")


def open_blob(checkpoint: Path, name: str) -> IO[bytes]:
    """A blob that passes its checksum, and stays readable when the checkpoint is pruned."""
    return _open_checked(checkpoint, name, keep=False)[0]


def read_blob(checkpoint: Path, name: str, *, keep: bool = True) -> bytes:
    """A blob that passes its checksum. Without `keep` it is only checked, a block at a time."""
    file, data = _open_checked(checkpoint, name, keep=keep)
    file.close()
    return data


def _open_checked(checkpoint: Path, name: str, *, keep: bool) -> tuple[IO[bytes], bytes]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(checkpoint / name, "rb"))
            data = file.read() if keep else b""
            found = digest(itertools.chain([data], _blocks(file)))
        except OSError:
            raise Damaged("one of its files is missing") from None
        if found != name:
            raise Damaged("one of its files fails its checksum")
        stack.pop_all()
    return file, data


class Draft:
    """A checkpoint being written. Left without `commit`, it leaves nothing."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._previous = [folder / position.name for position in scan(folder)[-1:]]
        self.path = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder))
        self._files = ExitStack()

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._files.close()
        shutil.rmtree(self.path, ignore_errors=True)

    def add(self, parts: list[Any]) -> str:
        """Store the concatenation of some buffers, and return the blob's name."""
        name = digest(parts)
        self._write(name, parts)
        return name

    def spool(self, parts: Iterable[Any]) -> Callable[[], str]:
        """Like `add`, in two halves. The first only hands the buffers to the kernel, and the second needs them no more."""
        path = self.path / _SPOOL
        file = self._files.enter_context(open(path, "x+b"))  # noqa: SIM115
        file.writelines(parts)

        def finish() -> str:
            with file:
                file.seek(0)
                name = digest(_blocks(file))
                os.fsync(file.fileno())  # after the reading, so that it tells of any page that the kernel has lost
            path.replace(self.path / name)
            return name

        return finish

    def reuse(self, name: str) -> bool:
        """Share a blob with the checkpoint before this one, where it has it."""
        for previous in self._previous:
            with suppress(OSError):
                os.link(previous / name, self.path / name)
        return (self.path / name).exists()

    def commit(self, position: Position, content: dict[str, Any]) -> None:
        manifest = {"format": FORMAT, "sha256": _seal(content), "content": content}
        self._write(MANIFEST, [json.dumps(manifest).encode()])
        _sync_folder(self.path)
        remove(self._folder, position)
        self.path.rename(self._folder / position.name)
        _sync_folder(self._folder)

    def _write(self, name: str, parts: list[Any]) -> None:
        with suppress(FileExistsError), open(self.path / name, "xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems refuse
            os.fsync(fd)
    finally:
        os.close(fd)


def remove(folder: Path, position: Position) -> None:
    hidden = folder / f"{PARTIAL}{position.name}"  # half a checkpoint must never be visible
    with suppress(FileNotFoundError):
        (folder / position.name).rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def prune(folder: Path, keep: int) -> None:
    """Keep the newest by step, and the last state of every `fit`."""
    positions = scan(folder)
    last_of_fit = {position.fit: position for position in positions}
    for position in {*_all(folder)} - {*positions[-keep:]}:
        if last_of_fit.get(position.fit) != position:
            remove(folder, position)


def sweep(folder: Path, prefix: str = PARTIAL) -> None:
    """Remove what a killed writer left."""
    for path in folder.glob(prefix + "*"):
        shutil.rmtree(path, ignore_errors=True)


def clear(folder: Path) -> None:
    for position in _all(folder):
        remove(folder, position)
    for fit in void_fits(folder):
        (folder / f"{VOID}{fit}").unlink(missing_ok=True)
    sweep(folder)


def blobs(content: dict[str, Any]) -> list[str]:
    """The names of all that a manifest refers to."""
    return list(dict.fromkeys([content["arrays"], *(name for file in content["files"].values() for name in file)]))
