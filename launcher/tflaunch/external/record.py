"""What a replaced rank 0 must know beside the checkpoints. It lies in their folder, which outlives any machine."""

from __future__ import annotations

import hashlib
import json
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tflaunch.errors import UsageError
from tflaunch.spec.config import RunConfig
from tflaunch.store import checkpoints
from tflaunch.store.files import write_atomically

FORMAT = 1
FILE = "run.json"


@dataclass
class Record:
    seed: int
    arguments: str  # a digest, since they may hold a secret
    attempt: int = -1
    finished_script: str | None = None  # its digest, once it has succeeded
    trackers: dict[str, str] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_atomically(folder / FILE, json.dumps({"format": FORMAT, **asdict(self)}).encode())


def claim(folder: Path, config: RunConfig, seed: int | None) -> Record:
    """The same name must mean the same run, or a new job would silently end with an old one's weights."""
    command = shlex.join([Path(config.script).name, *config.args])
    record = Record(config.training.seed, hashlib.sha256(command.encode(errors="replace")).hexdigest())
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        old, saved = _read(folder), checkpoints.scan(folder)
        if saved:
            _require_same_run(folder, old, record, config, seed)
        if old and (saved or (old.arguments == record.arguments and seed in (None, old.seed))):
            record = old
        record.attempt = max([old.attempt if old else -1, *(position.attempt for position in saved)])
        record.save(folder)
    except OSError as error:
        raise UsageError(f"cannot keep checkpoints in {folder}: {error.strerror}.") from None
    return record


def _read(folder: Path) -> Record | None:
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        data = json.loads((folder / FILE).read_bytes())
        if data.pop("format") > FORMAT:
            raise UsageError(f"{folder} was written by a newer tflaunch. Upgrade tflaunch to resume from it.")
        return Record(**data)
    return None


def _require_same_run(folder: Path, old: Record | None, new: Record, config: RunConfig, seed: int | None) -> None:
    if old is None:
        what = "a run that `tflaunch worker` has no record of"
    elif old.arguments != new.arguments:
        what = "a run with another script or other arguments"
    elif seed not in (None, old.seed):
        what = f"a run with the seed {old.seed}"
    elif old.finished_script not in (None, config.script_digest()):
        what = "a finished run of an earlier version of the script"
    else:
        return
    raise UsageError(f"{folder} holds the checkpoints of {what}. Give this one another --name, or move that folder.")
