"""Making, finding and addressing the runs under TFLAUNCH_HOME."""

import difflib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import cast

from tflaunch.config.run import RunConfig
from tflaunch.config.values import check_path
from tflaunch.errors import UsageError, cannot, value_of
from tflaunch.store.files import is_at, write_atomically
from tflaunch.store.leases import is_in_use
from tflaunch.store.paths import RunPaths
from tflaunch.wire import targets
from tflaunch.wire.channel import encode
from tflaunch.wire.events import Inquiry, UserRequest

LEAVING_TIME = 5.0
DELETED = "its folder, or its journal, was deleted or moved"


def runs_folder() -> Path:
    if home := os.environ.get("TFLAUNCH_HOME"):
        with value_of("TFLAUNCH_HOME"):
            return Path(os.path.expanduser(check_path(home))).absolute() / "runs"
    import platformdirs

    return platformdirs.user_state_path("tflaunch") / "runs"


def named(name: str) -> RunPaths:
    return RunPaths(runs_folder() / name)


def stem(script: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", targets.name(script)).strip(".-")[:48] or "run"


def free_names(script: str, folder: Path) -> Iterator[str]:
    taken = (re.fullmatch(re.escape(stem(script)) + r"-([0-9]+)", path.name) for path in folder.glob("*"))
    first = 1 + max((int(match[1]) for match in taken if match), default=0)
    return (f"{stem(script)}-{number}" for number in itertools.count(first))


def likely_name(config: RunConfig) -> str:
    """The name that a run would get if it started now."""
    return config.name or next(free_names(config.script, runs_folder()))


def create(name: str | None, script: str, folder: Path) -> RunPaths:
    """Claim a name. `mkdir` decides between runs that start at the same moment."""
    for candidate in [name] if name else free_names(script, folder):
        paths = RunPaths(folder / candidate)
        with making(paths):
            paths.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                paths.root.mkdir(mode=0o700)
                _furnish(paths)
                return paths
    if not is_run(paths):
        raise UsageError(f"{paths.root} exists, and holds no run. Move or delete it, or pick another name.")
    raise UsageError(f'a run named "{name}" exists. Continue it with `tflaunch restart {name}`, or pick another name.')


def _furnish(paths: RunPaths) -> None:
    try:
        paths.create()
        paths.supervisor_lock.touch(0o600)
    except OSError:
        shutil.rmtree(paths.root, ignore_errors=True)
        raise


def making(paths: RunPaths) -> AbstractContextManager[None]:
    return cannot(f"make {paths.root}", "Set TFLAUNCH_HOME to a folder that you can write to.")


def is_run(paths: RunPaths) -> bool:
    return paths.journal.is_file() or paths.config.is_file()


def all_runs() -> list[RunPaths]:
    """Oldest first, by the last `up` or `restart`."""
    dated = []
    for folder in runs_folder().glob("*"):
        paths = RunPaths(folder)
        with suppress(OSError):
            if is_run(paths):
                dated.append(((paths.config if paths.config.exists() else folder).stat().st_mtime_ns, folder))
    return [RunPaths(folder) for _, folder in sorted(dated)]


def find(name: str | None, sweeps: Iterable[str] | None = None) -> RunPaths:
    """The run of that name, or the latest. `sweeps` are names that the command would also have taken."""
    if name and "/" not in name and is_run(named(name)):
        return named(name)
    runs = all_runs()
    if name:
        close = difflib.get_close_matches(name, [*(sweeps or ()), *(run.root.name for run in runs)], 1)
        hint = f'Did you mean "{close[0]}"?' if close else "`tflaunch ls` lists the runs."
        raise UsageError(f'there is no {"run" if sweeps is None else "run or sweep"} named "{name}". {hint}')
    if not runs:
        raise UsageError("there are no runs yet. Start one with `tflaunch up SCRIPT`.")
    return runs[-1]


def is_supervised(paths: RunPaths) -> bool:
    return is_in_use(paths.supervisor_lock)


def collection_mark(paths: RunPaths, attempt: int) -> Path:
    """It is there once all files of that attempt's remote chief have come."""
    return paths.internal / f"collected-{attempt}"


def wait_for_processes(paths: RunPaths) -> None:
    """After a run's end. Agents whose supervisor was killed take a few seconds to stop their workers."""
    deadline = time.monotonic() + LEAVING_TIME
    while any(map(is_in_use, paths.internal.glob("*.lock"))) and time.monotonic() < deadline:
        time.sleep(0.01)


def request(paths: RunPaths, message: UserRequest | Inquiry) -> Path:
    """Leave a request for the supervisor. A file needs no port, and also works across a shared file system."""
    write_atomically(path := paths.requests / f"{time.time_ns()}-{os.getpid()}.json", encode(message))
    return path


def request_stop(paths: RunPaths, *, force: bool) -> None:
    try:
        request(paths, {"type": "stop", "force": force})
    except OSError:
        # A full disk takes no new file, but an empty one can still change its length.
        os.truncate(paths.supervisor_lock, max(1 + force, paths.supervisor_lock.stat().st_size))


def _requests(paths: RunPaths, *, take: bool) -> list[UserRequest | Inquiry]:
    messages: list[UserRequest | Inquiry] = []
    for path in sorted(paths.requests.glob("[0-9]*.json")):
        with suppress(OSError, ValueError):
            data = path.read_bytes()
            if take:
                path.unlink()
            match message := json.loads(data):
                case {"type": "stop"} | {"type": "scale", "workers": int()} | {"type": "abort", "message": str()}:
                    messages.append(cast(UserRequest, message))
                case {"type": "stacks" | "fetch", "id": str()}:
                    messages.append(cast(Inquiry, message))
    with suppress(OSError):
        if length := paths.supervisor_lock.stat().st_size:
            messages.append({"type": "stop", "force": length > 1})
            if take:
                os.truncate(paths.supervisor_lock, 0)
    return messages


def wants_stop(paths: RunPaths) -> bool:
    """Whether a request to stop is still waiting."""
    return any(message["type"] == "stop" for message in _requests(paths, take=False))


def take_requests(paths: RunPaths) -> list[UserRequest | Inquiry]:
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
