"""Giving blueprints to a checkpoint of an earlier release, which holds only values.

The run's script is started in a scratch folder, as a trial of `verify` is, so that it changes none of the user's files.
It resumes from a copy of the checkpoint, and `worker.checkpoint.conversion` ends it there.
"""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflaunch.config.run import LOCALHOST, HostConfig, RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import following, leftovers, starting
from tflaunch.store import checkpoints, runs, stored
from tflaunch.store.blueprints import CONVERTED, TO_CONVERT
from tflaunch.store.checkpoints import Position
from tflaunch.store.files import write_atomically
from tflaunch.store.model_files import Opened
from tflaunch.store.paths import RunPaths


def convert(paths: RunPaths, config: RunConfig, checkpoint: Path, old: Opened, scratch: Path) -> Opened:
    """The same checkpoint with blueprints. Its `call` is the one that the script has made now."""
    position = Position.parse(checkpoint.name)
    assert position
    problem = f"{checkpoint} is from an earlier tflaunch, and holds no description of its model"
    if not os.path.isdir(config.project):
        raise UsageError(f"{problem}. Only the script can give one, and its folder {config.project} is gone.")
    trial = _prepare(paths, config, checkpoint, position, old, scratch)
    leftovers.heed_hangup()
    with leftovers.cleared_after(trial):
        starting.restart(trial, stored.config(trial), fresh=False)
        summary = following.wait_or_stop(trial)
    if not (result := trial.internal / CONVERTED / position.name).exists():
        said = [*summary.notices, *(failure.message for failure in summary.failures)]
        cause = said[-1] if said else "it did not come to the same training call"
        raise UsageError(f"{problem}. The script was run here to give one, in vain: {cause}")
    new = Opened.at(result)
    _compare(old.content["call"], new, problem)
    return new


def _prepare(
    paths: RunPaths, config: RunConfig, checkpoint: Path, position: Position, old: Opened, scratch: Path
) -> RunPaths:
    trial = runs.create(paths.root.name, config.script, scratch)
    here = next((host.python for host in config.hosts if host.is_local and os.path.exists(host.python)), sys.executable)
    training = replace(config.training, probe=(1, 0), checkpoint_every=("steps", 2**62), shares="even")
    hosts = [HostConfig(LOCALHOST, here, gpus=[])]
    alone = RunConfig(config.script, config.args, config.project, hosts, trial.root.name, workers=1, max_restarts=0)
    write_atomically(trial.config, replace(alone, training=training, token="export").to_json())
    write_atomically(trial.env, json.dumps(stored.env(paths) if paths.env.exists() else {}).encode())
    write_atomically(trial.internal / TO_CONVERT, position.name.encode())
    # The script's sources as they were when it wrote the checkpoint.
    pinned = {int(found.name.partition("-")[2]): found for found in paths.internal.glob("sources-[0-9]*")}
    if launches := [launch for launch in pinned if launch <= position.attempt]:
        shutil.copytree(pinned[max(launches)], trial.pinned_source(0, "").parent)
    earlier = {one.fit: one for one in checkpoints.scan(checkpoint.parent) if one.fit < position.fit}
    for one in earlier.values():
        shutil.copytree(checkpoint.parent / one.name, trial.checkpoints / one.name)
    with checkpoints.Draft(trial.checkpoints) as draft:  # from the open file, since a live run may prune the folder
        old.file.seek(0)
        draft.spool(iter(lambda: old.file.read(2**20), b""))()
        draft.commit(position, {**old.content, "files": {}})
    return trial


def _compare(then: dict[str, Any], new: Opened, problem: str) -> None:
    """The values fit any model of the same shapes, and a vocabulary comes from the data."""
    now = new.content["call"]
    if then["code"] != now["code"]:
        new.close()
        raise UsageError(f"{problem}. Only the script can give one, and it has changed since. Undo the change.")
    if then["data"] != now["data"]:
        for blueprint in new.content["models"].values():
            obstacle = "the script's data has changed since the checkpoint, so a layer may have adapted to other data"
            blueprint.update(archive=None, obstacle=blueprint["obstacle"] or obstacle)
