"""Keeping a change inside the run's `Workspace`, if it has one."""

import os
from typing import Any

from tflaunch.store.workspace import Workspace
from tflaunch.worker.core.local import Local
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import names
from tflaunch.worker.files.board import inside

_is_busy = Local(False)


@per_run
def workspace() -> Workspace | None:
    return Workspace(run.paths) if run.project.is_relative_to(os.path.realpath(run.paths.workspace)) else None


def before_change(kind: str, *given: Any) -> None:
    """Also for the calls inside another change, such as the files of an archive that is unpacked."""
    if (own := workspace()) and not _is_busy.get():
        with _is_busy.set(True), inside.set(True):
            for path in filter(names.local_path, given):
                own.make_own(os.path.join(os.getcwd(), os.fsdecode(path)), is_removed=kind == "remove")
