"""The files of `Dataset.cache`. One worker fills the file, and until it is whole each other fills one of its own."""

import glob
import os
import tempfile
import threading
from contextlib import suppress
from typing import Any

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import lockstep
from tflaunch.worker.files.board import board
from tflaunch.worker.files.call import Call
from tflaunch.worker.files.history import history
from tflaunch.worker.files.lockstep import Change

_used = per_run(dict[str, str])  # by the script's path, the one that this worker uses
_unfinished = per_run(dict[str, Change])  # by the one that it uses


def _is_whole(path: str) -> bool:
    return os.path.exists(f"{path}.index")


def cache(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call("self filename", original, args, kwargs)
    if not (change := lockstep.begin("create", call.get("filename"))):
        return call()
    path = change.paths[-1]

    def clear_up() -> bool:
        is_whole = _is_whole(path)
        if not is_whole and path not in _used():
            for left in glob.glob(f"{glob.escape(path)}_[0-9]*.*") if history().began_cache(path) else ():
                if left.endswith((".lockfile", ".index")) or ".data-" in left or ".tempstate" in left:
                    with suppress(OSError):
                        os.unlink(left)
            history().note("cache", path)
        return is_whole

    is_whole = lockstep.once(change, clear_up)
    # A host that is not known to share a disk with the chief's may yet share a path outside its copy of the project.
    may_be_the_chiefs = 0 not in (run.rank, *board().peers) and run.portable(os.path.realpath(path)).startswith("/")
    is_real = is_whole or (change.is_mine and not may_be_the_chiefs)
    if path not in _used():
        _used()[path] = path if is_real else os.path.join(tempfile.mkdtemp(dir=run.scratch), "cache")
    if not is_whole and change.key and change.is_ordered:
        _unfinished()[path if is_real else _used()[path]] = change
        board().held.add(change.key)
    return call() if is_real else call(filename=_used()[path])


def next_element(original: Any, self: Any) -> Any:
    """For an iterator. A worker whose pass has filled its own cache goes on only when the script's is whole too."""
    try:
        return original(self)
    except StopIteration:
        for path in list(_unfinished()) if run.reporter.is_worker else ():
            with lockstep.inside.set(True):
                if _is_whole(path) and (change := _unfinished().pop(path, None)):
                    _finish(change)
        raise


def _finish(change: Change) -> None:
    if change.is_mine:
        board().post("closed", change.key)
    elif threading.current_thread() is threading.main_thread():
        lockstep.wait_until_closed(change)
    board().held.discard(change.key)
