"""What a replaced rank 0 must know beside the checkpoints. It lies in their folder, which outlives any machine."""

import errno
import hashlib
import json
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflaunch.backends.external.cluster import Cluster
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.store import checkpoints, ownership, stored
from tflaunch.store.locks import Lock

FORMAT = 1
FILE = ownership.WORKER_RECORD
_LOCK = ".leader.lock"


@dataclass
class GroupRecord:
    seed: int
    arguments: str  # a digest, since they may hold a secret
    attempt: int = -1
    finished_script: str | None = None  # its digest, once it has succeeded
    trackers: dict[str, str] = field(default_factory=dict)
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)
    void_fits: list[int] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        stored.save(folder / FILE, self, format=FORMAT)

    def save_if_possible(self, folder: Path) -> None:
        with suppress(OSError):
            self.save(folder)


@contextmanager
def sole_leader(folder: Path, owner: ownership.Owner, cluster: Cluster, say: Callable[[str], None]) -> Iterator[None]:
    """Every run of `tflaunch worker` with this name has the same id, so a lock keeps them to one at a time."""
    group = hashlib.sha256(json.dumps([] if cluster.is_alone else cluster.endpoints).encode()).hexdigest().encode()
    with closing(Lock(folder / _LOCK)) as lock:
        try:
            ownership.claim(folder, owner)
            _await_lock(lock, group, say)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise _unwritable(folder, error) from None
            say(f"warning: {folder} cannot be locked, so nothing keeps another run of this name out of it")
        yield


def _await_lock(lock: Lock, group: bytes, say: Callable[[str], None]) -> None:
    """A rank 0 under the same TF_CONFIG is the one that this one replaces, and will end."""
    folder = lock.path.parent
    while not lock.take():
        if lock.has_live_holder and lock.path.read_bytes() not in (group, b""):
            raise UsageError(
                f"{folder} is in use by another run named {folder.name}, under another TF_CONFIG. "
                f"Give this one another --name or --checkpoint-dir.{lock.footnote}"
            )
        if news := lock.news(f"the earlier rank 0 of {folder.name}"):
            say(news)
        time.sleep(0.05)
    assert lock.fd is not None
    os.pwrite(lock.fd, group, 0)


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot keep checkpoints in {folder}: {error.strerror}.")


def claim(folder: Path, config: RunConfig, seed: int | None) -> GroupRecord:
    """The same name must mean the same run, or a new job would silently end with an old one's weights."""
    command = shlex.join([Path(config.script).name, *config.args])
    record = GroupRecord(config.training.seed, hashlib.sha256(command.encode(errors="replace")).hexdigest())
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        old, saved = _read(folder), checkpoints.scan(folder)
        if old and config.has_new_args:
            old.arguments, old.finished_script = record.arguments, None
        if saved:
            _require_same(folder, old, record, config, seed)
        if old and (saved or (old.arguments == record.arguments and seed in (None, old.seed))):
            record = old
        record.attempt = max([old.attempt if old else -1, *(position.attempt for position in saved)])
        record.save(folder)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return record


def _read(folder: Path) -> GroupRecord | None:
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        data = json.loads((folder / FILE).read_bytes())
        if data.pop("format") > FORMAT:
            raise UsageError(f"{folder} was written by a newer tflaunch. Upgrade tflaunch to resume from it.")
        return GroupRecord(**data)
    return None


def _require_same(folder: Path, old: GroupRecord | None, new: GroupRecord, config: RunConfig, seed: int | None) -> None:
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
