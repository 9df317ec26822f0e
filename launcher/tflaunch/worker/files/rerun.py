"""Running the code before a search again, on a disk where the chief has run it and trials may be under way.

What exists is then left as it is. Only what this worker has made itself can be removed, moved or written anew.
"""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch.store.files import locked
from tflaunch.worker.core.runtime import per_run
from tflaunch.worker.files import names


@dataclass
class _State:
    guard: Path | None = None  # held from a first real change on, so that no other takes a passing file for the chief's
    held: ExitStack = field(default_factory=ExitStack)
    own: list[str] = field(default_factory=list)


_state = per_run(_State)


def begin(guard: Path) -> None:
    _state().guard = guard


def end() -> None:
    _state().guard = None
    _state().held.close()


def is_done(kind: str, paths: list[str]) -> bool:
    """Whether a change must be left out."""
    state, is_destructive = _state(), kind in ("remove", "move")
    if not state.guard or kind in ("append", "update", "pause"):
        return False
    if any(names.is_within(paths[0 if is_destructive else -1], own) for own in state.own):
        return False
    if is_destructive:
        return True
    with ExitStack() as turn:
        if not state.own:
            turn.enter_context(locked(state.guard))
        if os.path.lexists(paths[-1]):
            return True
        state.own.append(paths[-1])
        state.held.push(turn.pop_all())
    return False
