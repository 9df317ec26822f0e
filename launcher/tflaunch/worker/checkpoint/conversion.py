"""The worker's side of `runs.converting`: once the script has taken an older checkpoint, store it with blueprints."""

import os
from collections.abc import Mapping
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
from tflaunch.worker.identity.matching import Call

_calls = per_run(dict[Position, Call])


def note_call(position: Position, call: Call) -> None:
    """Keep the call that has claimed the wanted checkpoint, as the script makes it today."""
    if run.is_verifying and read_end(run.paths.internal / TO_CONVERT, 200) == position.name:
        _calls()[position] = call


def end_if_wanted(saved: Saved[Any], objects: Mapping[str, Any], groups: Groups) -> None:
    """Call when `groups` have the checkpoint's values. For the wanted checkpoint, it does not return."""
    if not (call := _calls().get(saved.position)):
        return
    packer = Packer()
    models = Blueprints().pack(objects, groups, packer.variables(groups), packer)
    layout, parts = to_bytes(packer.arrays)
    with checkpoints.Draft(run.paths.internal / CONVERTED) as draft:
        draft.commit(saved.position, {"call": call, "models": models, "layout": layout, "arrays": draft.add(parts)})
    run.reporter.finish()
    os._exit(0)
