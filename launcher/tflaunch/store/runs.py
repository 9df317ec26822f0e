"""Making, finding and addressing the runs under TFLAUNCH_HOME."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tflaunch.config.values import check_path
from tflaunch.errors import Damaged, RunDeleted, UsageError
from tflaunch.store import schedulers
from tflaunch.store.files import is_at, is_held, write_atomically
from tflaunch.store.journal import JournalReader, fold
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Event, Summary
from tflaunch.wire.protocol import Message, encode

LEAVING_TIME = 5.0
RECAP_TIME = 3.0
DELETED = "its folder, or its journal, was deleted or moved"


def runs_folder() -> Path:
    if home := os.environ.get("TFLAUNCH_HOME"):
        try:
            return Path(os.path.expanduser(check_path(home))).absolute() / "runs"
        except ValueError as error:
            raise UsageError(f"TFLAUNCH_HOME: {error}") from None
    import platformdirs

    return platformdirs.user_state_path("tflaunch") / "runs"


def stem(script: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", Path(script).stem).strip(".-")[:48] or "run"


def free_names(script: str, folder: Path) -> Iterator[str]:
    taken = (re.fullmatch(re.escape(stem(script)) + r"-([0-9]+)", path.name) for path in folder.glob("*"))
    first = 1 + max((int(match[1]) for match in taken if match), default=0)
    return (f"{stem(script)}-{number}" for number in itertools.count(first))


def create(name: str | None, script: str, folder: Path) -> RunPaths:
    """Claim a name. `mkdir` decides between runs that start at the same moment."""
    for candidate in [name] if name else free_names(script, folder):
        paths = RunPaths(folder / candidate)
        try:
            paths.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                paths.root.mkdir(mode=0o700)
                _furnish(paths)
                return paths
        except OSError as error:
            raise unwritable(paths, error) from None
    if not _is_run(paths):
        raise UsageError(f"{paths.root} exists, and holds no run. Move or delete it, or pick another name.")
    raise UsageError(f'a run named "{name}" exists. Continue it with `tflaunch restart {name}`, or pick another name.')


def _furnish(paths: RunPaths) -> None:
    try:
        paths.create()
        paths.supervisor_lock.touch(0o600)
    except OSError:
        shutil.rmtree(paths.root, ignore_errors=True)
        raise


def unwritable(paths: RunPaths, error: OSError) -> UsageError:
    return UsageError(
        f"cannot make {paths.root}: {error.strerror}. Set TFLAUNCH_HOME to a folder that you can write to."
    )


def _is_run(paths: RunPaths) -> bool:
    return paths.journal.is_file() or paths.config.is_file()


def all_runs() -> list[RunPaths]:
    """Oldest first, by the last `up` or `restart`."""
    dated = []
    for folder in runs_folder().glob("*"):
        paths = RunPaths(folder)
        with suppress(OSError):
            if _is_run(paths):
                dated.append(
                    ((paths.config if paths.config.exists() else folder).stat().st_mtime_ns, folder.name, paths)
                )
    return [paths for *_, paths in sorted(dated)]


def find(name: str | None) -> RunPaths:
    if name and "/" not in name and _is_run(paths := RunPaths(runs_folder() / name)):
        return paths
    runs = all_runs()
    if name:
        import difflib

        close = difflib.get_close_matches(name, [run.root.name for run in runs], 1)
        hint = f'Did you mean "{close[0]}"?' if close else "`tflaunch ls` lists the runs."
        raise UsageError(f'there is no run named "{name}". {hint}')
    if not runs:
        raise UsageError("there are no runs yet. Start one with `tflaunch up SCRIPT`.")
    return runs[-1]


def is_supervised(paths: RunPaths) -> bool:
    return is_held(paths.supervisor_lock)


def wait_for_processes(paths: RunPaths) -> None:
    """After a run's end. Agents whose supervisor was killed take a few seconds to stop their workers."""
    deadline = time.monotonic() + LEAVING_TIME
    while any(map(is_held, paths.internal.glob("*.lock"))) and time.monotonic() < deadline:
        time.sleep(0.01)


def request(paths: RunPaths, message: Message) -> None:
    """Leave a request for the supervisor. A file needs no port, and also works across a shared file system."""
    write_atomically(paths.requests / f"{time.time_ns()}-{os.getpid()}.json", encode(message))


def stop(paths: RunPaths, *, force: bool) -> None:
    backend = schedulers.of(paths)
    if is_supervised(paths) or (backend and not (paths.journal.exists() and fold(paths).ended)):
        try:
            request(paths, {"type": "stop", "force": force})
        except OSError:
            # A full disk takes no new file, but an empty one can still change its length.
            os.truncate(paths.supervisor_lock, max(1 + force, paths.supervisor_lock.stat().st_size))
    if backend:
        backend.stop(paths, force=force)


def _requests(paths: RunPaths, *, take: bool) -> list[Message]:
    messages = []
    for path in sorted(paths.requests.glob("[0-9]*.json")):
        with suppress(OSError, ValueError):
            data = path.read_bytes()
            if take:
                path.unlink()
            match message := json.loads(data):
                case {"type": "stop"} | {"type": "scale", "workers": int()}:
                    messages.append(message)
    with suppress(OSError):
        if length := paths.supervisor_lock.stat().st_size:
            messages.append({"type": "stop", "force": length > 1})
            if take:
                os.truncate(paths.supervisor_lock, 0)
    return messages


def wants_stop(paths: RunPaths) -> bool:
    """Whether a request to stop is still waiting."""
    return any(message["type"] == "stop" for message in _requests(paths, take=False))


def take_requests(paths: RunPaths) -> list[Message]:
    return _requests(paths, take=True)


@contextmanager
def no_remains(paths: RunPaths) -> Iterator[None]:
    """Around a run's life. If its folder is deleted, remove what its last writers have made in that place since."""
    folder = os.open(paths.root, os.O_RDONLY)
    try:
        yield
    finally:
        if not is_at(paths.root, folder) and not paths.supervisor_lock.exists():  # or it is a new run's
            shutil.rmtree(paths.root, ignore_errors=True)
        os.close(folder)


class Follower:
    """Reads a run from outside. One whose supervisor has gone without a last word has failed, unless a scheduler
    knows better.
    """

    def __init__(self, paths: RunPaths, *, cached: bool = True) -> None:
        self.paths = paths
        self._reader = JournalReader(paths, cached=cached)
        self._inodes = self._identify()

    def poll(self) -> tuple[Summary, list[Event]]:
        # The lock comes first: a supervisor that has let go of it has written its last event.
        supervised = is_supervised(self.paths)
        events = self._read()
        if not supervised and not self._reader.summary.ended:
            message = f"the supervisor was killed, or the machine went down (see {self.paths.supervisor_log})"
            backend = schedulers.of(self.paths)
            state = backend.look(self.paths) if backend else {"state": "failed", "message": message}
            events += self._read()  # a scheduler takes time to answer
            if state and not (summary := self._reader.summary).ended:
                summary.apply({**state, "type": "state", "time": summary.updated})
        return self._reader.summary, events

    def _identify(self) -> set[tuple[Path, int]]:
        """A deletion takes these files in any order, and a new run of the same name has others."""
        found = set()
        for path in (self.paths.journal, self.paths.supervisor_lock):
            with suppress(FileNotFoundError):
                found.add((path, path.stat().st_ino))
        return found

    def _read(self, deadline: float | None = None) -> list[Event]:
        events, name, deadline = [], self.paths.root.name, deadline or time.monotonic() + RECAP_TIME
        with suppress(FileNotFoundError):
            events = self._reader.read()
        if not self._inodes <= self._identify():
            raise RunDeleted(f"{name} is gone: {DELETED} ({self.paths.root}). A run that is still live then ends.")
        if self._reader.summary.name:
            return events
        if is_supervised(self.paths) and time.monotonic() < deadline:  # its supervisor is about to recap
            time.sleep(0.1)
            return events + self._read(deadline)
        raise Damaged(
            f"{self.paths.journal} is missing, empty or damaged, so the state of {name} is not known. "
            f"`tflaunch restart {name}` continues it from its checkpoints."
        )


def wait_or_stop(paths: RunPaths) -> Summary:
    """Wait for a run that only serves this command, and stop it if the wait is interrupted."""
    follower = Follower(paths)
    try:
        while not (summary := follower.poll()[0]).ended:
            time.sleep(0.05)
        return summary
    finally:
        stop(paths, force=True)
        wait_for_processes(paths)


def summarize(paths: RunPaths) -> Summary:
    return Follower(paths).poll()[0]
