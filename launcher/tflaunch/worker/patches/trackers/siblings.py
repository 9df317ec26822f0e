"""Notes between the chief and the workers that share its run folder.

A collective would not do: a script may use a tracker before it imports TensorFlow, or on some ranks only.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflaunch.store.files import write_atomically
from tflaunch.worker.core.runtime import per_run, run

PATIENCE = 60.0  # for the chief to begin the run that another worker has come to
INTERVAL = 0.02

_counts = per_run(Counter[str])
_unanswered = per_run(set[str])


def own_folder(tracker: str) -> Path:
    """For what a stand-in writes. It goes when the attempt ends."""
    return run.scratch / f"{tracker}-of-rank-{run.rank}"


def post(subject: str, value: Any = True) -> None:
    with suppress(OSError):
        write_atomically(_path(subject), json.dumps(value, default=str).encode())


def read(subject: str) -> Any:
    with suppress(OSError):
        return json.loads(_path(subject).read_bytes())


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(INTERVAL)
    return True


def is_beside_chief() -> bool:
    return run.paths.worker_stack(run.attempt, 0).exists()


def tell_of_run(kind: str, facts: dict[str, Any]) -> None:
    """Let the others give their next run of this kind the same id as the chief's. Scripts name files after it."""
    if run.is_chief and run.world > 1 and run.reporter.is_worker:
        post(_next(kind), facts)


def hear_of_run(kind: str) -> dict[str, Any]:
    """The chief's facts about its next run. Empty if they cannot be had."""
    if run.is_chief or run.is_verifying or not run.reporter.is_worker or not is_beside_chief():
        return {}
    subject = _next(kind)

    def has_come() -> bool:
        run.progress.tick()
        return _path(subject).exists()

    if not wait_until(has_come, 0 if kind in _unanswered() else PATIENCE):
        _unanswered().add(kind)
    return read(subject) or {}


def _next(kind: str) -> str:
    _counts()[kind] += 1
    return f"{kind}-{_counts()[kind]}"


def _path(subject: str) -> Path:
    return run.scratch / f"tracker-{subject}"
