"""Letting several workers run a script that was written to have the disk to itself."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tflaunch.store.files import locked
from tflaunch.worker.core.frames import caller, is_user_file
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import per_run, run

MADE, REMOVED = "mkdir", "remove"

_writes = per_run(dict[str, tuple[int, int]])  # by path: the meeting before its last write, and the writes since
_is_ours, _has_turn, _is_writing = Local(False), Local(False), Local(False)
is_writing = _is_writing.get


def local_path(path: Any) -> str | None:
    """The absolute path, or None for an open file or a URL."""
    if not isinstance(path, str | os.PathLike) or "://" in (text := os.fsdecode(path)):
        return None
    return os.path.abspath(text)


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]


def _mark(action: str, path: str) -> Path:
    return run.paths.internal / "done" / _key(action, path)


def made_in_this_attempt(path: str) -> bool:
    with suppress(OSError):
        return any(line.startswith(f"{run.attempt} ") for line in _mark(MADE, path).read_text().splitlines())
    return False


def tolerate(action: str, error: type[OSError], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that makes or removes a path, and drop its error if another worker has done the deed."""
    path = local_path(args[0]) if args else None
    if not path or _is_ours.get() or not is_user_file(caller("pathlib").f_code.co_filename):
        return original(*args, **kwargs)
    mark, me = _mark(action, path), f"{run.attempt} {run.rank}"
    with one_at_a_time(), _is_ours.set(True):
        existed = os.path.lexists(path)
        try:
            result = original(*args, **kwargs)
        except error:
            # Path.mkdir(parents=True) meets other errors on its way, and they pass through.
            if mark.exists() and set(mark.read_text().splitlines()) - {me} and os.path.lexists(path) == existed:
                return None
            raise
        if existed != (action == MADE):
            with suppress(OSError):
                mark.parent.mkdir(exist_ok=True)
                with open(mark, "a") as file:
                    file.write(me + "\n")
        return result


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Take turns with the workers that share this host's run folder."""
    if _has_turn.get() or run.world == 1:
        yield
        return
    with run.progress.waiting("turn"), locked(run.scratch / "turn"), run.progress.waiting(None), _has_turn.set(True):
        yield


def stand_in(path: Any) -> str:
    """Where a trial of `verify` writes in place of a path of the user's."""
    folder, name = os.path.split(os.path.realpath(path))
    scratch = run.paths.root / "files" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    scratch.mkdir(parents=True, exist_ok=True)
    return str(scratch / name)


def write_once(path: str, write: Callable[[str], object], *, in_place: bool = False) -> None:
    """Write a file once. The first worker to arrive writes, and the others wait until the file is whole.

    Nobody waits for a particular rank, so it also works when one rank alone writes, or each writes its own path.
    """
    if is_writing():
        write(path)
        return
    is_new_array = path.endswith((".npy", ".npz")) and not os.path.exists(path)  # a cache, to be read back
    path = os.path.realpath(stand_in(path) if run.is_verifying and not is_new_array else path)
    # Counting anew from each meeting keeps a write that one rank made alone from being confused with later ones.
    meeting, count = _writes().get(path, (0, 0))
    mine = _writes()[path] = run.progress.meetings, count + 1 if meeting == run.progress.meetings else 1
    claim = run.scratch / f"write-{_key(path)}"
    with one_at_a_time():
        # A worker that lags must not put an older version over a newer one either.
        if run.world > 1 and claim.exists() and tuple(map(int, claim.read_text().split())) >= mine:
            return
        with _is_writing.set(True), _is_ours.set(True):
            write(path) if in_place else write_aside(path, write)
        if run.world > 1:
            claim.write_text("{} {}".format(*mine))


def write_aside(path: str, write: Callable[[str], object]) -> None:
    """Write into a new folder and move its files into place. A folder, since writers add suffixes and shards."""
    folder, name = os.path.split(path)
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.path.isfile(path)):
        write(path)  # a device, or an error that should name the real path
        return
    prefix = f".tflaunch-{_key(run.settings.run_dir, name)[:8]}-"
    for stale in Path(folder).glob(prefix + "*"):  # from an attempt that was killed while it wrote
        if not stale.name.startswith(f"{prefix}{run.attempt}-"):
            shutil.rmtree(stale, ignore_errors=True)
    with _is_ours.set(True), tempfile.TemporaryDirectory(prefix=f"{prefix}{run.attempt}-", dir=folder) as aside:
        write(os.path.join(aside, name))
        for written in os.listdir(aside):
            os.replace(os.path.join(aside, written), os.path.join(folder, written))


def save_array(original: Any, *args: Any, **kwargs: Any) -> None:
    path = local_path(args[0]) if args else None
    if path and run.reporter.is_worker and is_user_file(caller().f_code.co_filename):
        write_once(path, lambda target: original(target, *args[1:], **kwargs))
    else:
        original(*args, **kwargs)
