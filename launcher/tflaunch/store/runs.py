"""Making, finding and addressing the runs under TFLAUNCH_HOME."""

from __future__ import annotations

import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.errors import UsageError
from tflaunch.protocol import Message, encode
from tflaunch.store import schedulers
from tflaunch.store.files import is_held, write_atomically
from tflaunch.store.journal import JournalReader
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Event, Summary

LEAVING_TIME = 5.0


def runs_folder() -> Path:
    if home := os.environ.get("TFLAUNCH_HOME"):
        return Path(home).expanduser().absolute() / "runs"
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
                paths.create()
                return paths
        except OSError as error:
            raise unwritable(paths, error) from None
    raise UsageError(f'a run named "{name}" exists. Continue it with `tflaunch restart {name}`, or pick another name.')


def unwritable(paths: RunPaths, error: OSError) -> UsageError:
    return UsageError(
        f"cannot make {paths.root}: {error.strerror}. Set TFLAUNCH_HOME to a folder that you can write to."
    )


def all_runs() -> list[RunPaths]:
    """Oldest first, by the last `up` or `restart`."""
    dated = []
    for folder in runs_folder().glob("*"):
        paths = RunPaths(folder)
        with suppress(OSError):
            if paths.journal.stat().st_size:
                dated.append((paths.config.stat().st_mtime_ns, folder.name, paths))
    return [paths for *_, paths in sorted(dated)]


def find(name: str | None) -> RunPaths:
    if name and "/" not in name and (paths := RunPaths(runs_folder() / name)).journal.is_file():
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
    if backend or is_supervised(paths):
        request(paths, {"type": "stop", "force": force})
    if backend:
        backend.stop(paths, force=force)


def wants_stop(paths: RunPaths) -> bool:
    """Whether a request to stop is still waiting."""
    for path in paths.requests.glob("[0-9]*.json"):
        with suppress(OSError, ValueError):
            if json.loads(path.read_bytes())["type"] == "stop":
                return True
    return False


def take_requests(paths: RunPaths) -> list[Message]:
    messages = []
    for path in sorted(paths.requests.glob("[0-9]*.json")):
        with suppress(OSError, ValueError):
            data = path.read_bytes()
            path.unlink()
            messages.append(json.loads(data))
    return messages


class Follower:
    """Reads a run from outside. One whose supervisor has gone without a last word has failed, unless a scheduler
    knows better.
    """

    def __init__(self, paths: RunPaths, *, cached: bool = True) -> None:
        self.paths = paths
        self._reader = JournalReader(paths, cached=cached)

    def poll(self) -> tuple[Summary, list[Event]]:
        # The lock comes first: a supervisor that has let go of it has written its last event.
        supervised = is_supervised(self.paths)
        events = self._reader.read()
        summary = self._reader.summary
        if not supervised and not summary.ended:
            message = f"the supervisor was killed, or the machine went down (see {self.paths.supervisor_log})"
            backend = schedulers.of(self.paths)
            state = backend.look(self.paths) if backend else {"state": "failed", "message": message}
            events += self._reader.read()  # a scheduler takes time to answer
            if state and not summary.ended:
                summary.apply({**state, "type": "state", "time": summary.updated})
        return summary, events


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
