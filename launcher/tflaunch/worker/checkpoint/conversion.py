"""The worker's side of `runs.converting`: once the script has taken an older checkpoint, store it with blueprints."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tflaunch.store import checkpoints
from tflaunch.store.blueprints import CONVERTED, TO_CONVERT
from tflaunch.store.checkpoints import Position
from tflaunch.store.files import read_end
from tflaunch.worker.checkpoint.blueprints import Blueprints
from tflaunch.worker.checkpoint.content import Saved
from tflaunch.worker.core.packing import Packer, to_bytes
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.variables import Groups
from tflaunch.worker.identity.matching import Call, Candidate, Choice

_calls = per_run(dict[Position, Call])
_guessed = per_run(set[int])  # the fits that only their order has matched


def _wanted() -> str:
    return read_end(run.paths.internal / TO_CONVERT, 200) if run.is_verifying else ""


def by_order(call: Call, candidates: Sequence[Candidate]) -> Choice | None:
    """Older checkpoints do not tell a loop's rounds apart. A script that skips none comes to them in order."""
    for one in candidates[:1] if _wanted() else ():
        if all(one.call.get(key) == call.get(key) for key in ("kind", "code", "site", "epochs", "initial_epoch")):
            _guessed().add(one.fit)
            return Choice(one, call)
    return None


def note_call(position: Position, call: Call) -> None:
    """Keep the call that has claimed the wanted checkpoint, as the script makes it today."""
    if _wanted() == position.name:
        _calls()[position] = call


def end_if_wanted(saved: Saved[Any], objects: Mapping[str, Any], groups: Groups) -> None:
    """Call when `groups` have the checkpoint's values. For the wanted checkpoint, it does not return."""
    if not (call := _calls().get(saved.position)):
        return
    packer = Packer()
    models = Blueprints().pack(objects, groups, variables := packer.variables(groups), packer)
    if saved.position.fit in _guessed():
        then, now = ([name for name, _ in one.get("weights", [])] for one in (saved.content.variables, variables))
        obstacle = "the checkpoint does not say which round of the script's loop it is from"
        for blueprint in models.values():
            blueprint.update(archive=None, obstacle=obstacle, groups=blueprint["groups"] if then == now else [])
    layout, parts = to_bytes(packer.arrays)
    with checkpoints.Draft(run.paths.internal / CONVERTED) as draft:
        draft.commit(saved.position, {"call": call, "models": models, "layout": layout, "arrays": draft.add(parts)})
    run.reporter.finish()
    os._exit(0)
