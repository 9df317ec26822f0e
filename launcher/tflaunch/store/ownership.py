"""The one owner of a run's folder under `checkpoint.dir`, which runs from other homes and machines can also reach."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tflaunch.errors import UsageError
from tflaunch.store import checkpoints
from tflaunch.store.paths import RunPaths

WORKER_RECORD = "run.json"
_OWNER = ".owner.json"
_MARK = ".run-"  # a host that sees the run's mark shares the folder. Earlier releases left only these.


@dataclass(frozen=True)
class Owner:
    run_id: str
    run_dir: str
    machine: str

    @classmethod
    def here(cls, run_id: str, run_dir: Path) -> Owner:
        return cls(run_id, os.path.realpath(run_dir), os.uname().nodename)


def claim(folder: Path, run: Owner, *, is_new: bool = False, known_step: int | None = None) -> None:
    """Take the folder, or confirm that the run has it. `known_step` is the newest checkpoint in the run's journal."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    owner = _read(folder)
    if owner and is_new and _is_abandoned(folder, owner, run):
        release(folder, owner.run_id)
        owner = None
    if owner is None:
        if not _is_open_to(folder, run, is_new, known_step):
            raise _taken(folder, None)
        _record(folder, run)
        owner = _read(folder)
    # A record that is cut short is another's, being written, unless the run has marked the folder before.
    if not (owner.run_id == run.run_id if owner else run.run_id in _marks(folder)):
        raise _taken(folder, owner)
    if not (mark := folder / (_MARK + run.run_id)).exists():
        mark.touch()


def belongs_to(folder: Path, run: Owner, known_step: int | None) -> bool:
    """Whether the checkpoints in the folder are this run's. It changes nothing."""
    if owner := _read(folder):
        return owner.run_id == run.run_id
    return run.run_id in _marks(folder) and _is_open_to(folder, run, False, known_step)


def is_for_original(folder: Path, run: Owner) -> bool:
    """Whether the run is a copy of the folder's owner, which is still in its place."""
    owner = _read(folder)
    return bool(owner and owner.run_dir != run.run_dir and RunPaths(Path(owner.run_dir)).config.exists())


def release(folder: Path, run_id: str) -> None:
    """For a run that has no checkpoints there, and never will."""
    (folder / (_MARK + run_id)).unlink(missing_ok=True)
    if (owner := _read(folder)) and owner.run_id == run_id:
        (folder / _OWNER).unlink(missing_ok=True)


def _read(folder: Path) -> Owner | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Owner(**json.loads((folder / _OWNER).read_bytes()))
    return None


def _record(folder: Path, run: Owner) -> None:
    """The exclusive `open` decides between runs that start at the same moment."""
    with suppress(FileExistsError), open(folder / _OWNER, "xb", buffering=0) as file:
        try:
            file.write(json.dumps(asdict(run)).encode())
        except OSError:
            (folder / _OWNER).unlink()
            raise


def _is_abandoned(folder: Path, owner: Owner, run: Owner) -> bool:
    """A new run stands where its owner stood, so that one has been deleted, and it left nothing to lose."""
    return (owner.run_dir, owner.machine) == (run.run_dir, run.machine) and not checkpoints.scan(folder)


def _marks(folder: Path) -> set[str]:
    marks = {path.name.removeprefix(_MARK) for path in folder.glob(_MARK + "*")}
    return marks | ({_worker_id(folder)} if (folder / WORKER_RECORD).exists() else set())


def _worker_id(folder: Path) -> str:
    """A run of `tflaunch worker` has no token, since each rank 0 may start in a new home."""
    return f"{folder.name}-"


def _is_open_to(folder: Path, run: Owner, is_new: bool, known_step: int | None) -> bool:
    """For a folder without a recorded owner."""
    marks, steps = _marks(folder), [position.step for position in checkpoints.scan(folder)]
    if is_new:
        return not (marks or steps)
    if marks <= {run.run_id}:
        return True
    # Earlier releases also left the mark of a run that they refused, so the checkpoints must decide.
    # `tflaunch worker` compares them with its own record.
    return run.run_id in marks and (not steps or known_step in steps or run.run_id == _worker_id(folder))


def _taken(folder: Path, owner: Owner | None) -> UsageError:
    whose = f"another run named {folder.name}"
    if owner:
        whose += f", which was started in {owner.run_dir} on {owner.machine}"
    return UsageError(
        f"{folder} is kept for the checkpoints of {whose}. Start this one with another --name or checkpoint.dir. "
        "If the other run is no longer wanted, move or delete that folder."
    )
