"""Removing old runs from a remote host."""

import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path

from tflaunch.store.leases import is_in_use
from tflaunch.store.paths import RunPaths
from tflaunch.store.removal import Removal
from tflaunch.wire.messages import CleanOrder, CleanReply


def clean(order: CleanOrder) -> CleanReply:
    workdir = Path(order["workdir"]).expanduser()
    found = [run for run in workdir.glob("runs/*") if any(run.glob("*/.tflaunch"))]
    held = {lock.parents[2] for lock in workdir.glob("runs/*/*/.tflaunch/agent-*.lock") if is_in_use(lock)}
    live = [run for run in found if run.name in order["spare"] or run in held]
    if "own_files_of" in order:
        return _remove_own_files([run for run in found if run not in live], order["own_files_of"])
    doomed = [run for run in found if run not in live and order["only"] in (None, run.name)]
    runs = len(doomed)
    if order["everything"] and not live:
        doomed += [lock.parent for lock in workdir.glob("projects/*/lock") if not is_in_use(lock)]
        doomed += [library for library in workdir.glob("lib/*") if (library / "tflaunch/boot.py").exists()]
    files = (Path(folder, name) for path in doomed for folder, _, names in os.walk(path) for name in names)
    size = sum(file.lstat().st_size for file in files)
    for path in doomed:
        shutil.rmtree(path, ignore_errors=True)
    return {"type": "cleaned", "runs": runs, "bytes": size, "live": len(live)}


def _remove_own_files(ended: list[Path], checkpoint_dirs: dict[str, str | None]) -> CleanReply:
    removal, doomed = Removal(), [run for run in ended if run.name in checkpoint_dirs]
    for run in doomed:
        if given := checkpoint_dirs[run.name]:  # see `HostSetup._find_checkpoint_dir`
            for folder in Path(given).parent.glob(f"{glob.escape(run.name)}-[0-9]*"):
                removal.of_checkpoints(folder)
                removal.close(folder)
        for internal in list(run.glob("*/.tflaunch")):
            removal.of_run(RunPaths(internal.parent))
            if internal.parent.exists():
                internal.mkdir()  # by which a later `clean` knows it for a run
        with suppress(OSError):
            run.rmdir()
    return {
        "type": "cleaned",
        "runs": len(doomed),
        "bytes": removal.freed,
        "live": 0,
        "kept": list(map(str, removal.kept)),
    }
