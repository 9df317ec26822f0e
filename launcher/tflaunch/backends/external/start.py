"""From the command line to a leader or a follower."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tflaunch.backends.external import admission
from tflaunch.backends.external import record as records
from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.follower import Follower
from tflaunch.backends.external.leader import Leader
from tflaunch.backends.external.output import Output
from tflaunch.config.config import RunConfig
from tflaunch.errors import Damaged, UsageError
from tflaunch.runs import spawn
from tflaunch.store import ownership, runs, stored
from tflaunch.store.files import write_atomically
from tflaunch.store.journal import fold
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor.connection import Context
from tflaunch.wire.channel import Poller


def work(config: RunConfig, env: dict[str, str], cluster: Cluster, *, seed: int | None, events: bool) -> int:
    """Returns the exit code."""
    secret = admission.take_secret()
    name, home = config.name or runs.stem(config.script), runs.runs_folder().parent
    folder = config.checkpoint_dir and os.path.join(config.checkpoint_dir, name)
    config = replace(config, name=name, external=True, checkpoint_dir=folder, workers=len(cluster.endpoints))
    config.min_workers = None
    paths = RunPaths(home / "workers" / name / f"rank-{cluster.rank}" if cluster.rank else runs.runs_folder() / name)
    if _was_started_by_up(paths):
        raise UsageError(f'a run named "{name}" exists, which `tflaunch up` started. Pick another --name.')
    try:
        paths.create()
    except OSError as error:
        raise runs.unwritable(paths, error) from None
    output = Output(paths, cluster.rank, events=events)
    if cluster.rank:
        return Follower(Context(Poller(), paths, config, env, 0, None), cluster, output, secret).run()
    if runs.is_supervised(paths):
        output.say(f"waiting for the earlier rank 0 of {name} to end")
    with spawn.supervisor_lock(paths, math.inf), ExitStack() as stack:
        if folder:
            owner = ownership.Owner.here(config.run_id, paths.root)
            stack.enter_context(records.sole_leader(Path(folder), owner, cluster, output.say))
        return _lead(paths, config, env, cluster, seed, output, secret)


def _was_started_by_up(paths: RunPaths) -> bool:
    try:
        return not stored.config(paths).external
    except Damaged:
        return paths.env.exists()


def _lead(
    paths: RunPaths,
    config: RunConfig,
    env: dict[str, str],
    cluster: Cluster,
    seed: int | None,
    output: Output,
    secret: str,
) -> int:
    record = records.claim(Path(config.checkpoint_dir or paths.checkpoints), config, seed)
    config.training.seed = record.seed
    spawn.begin_journal(paths, config)
    write_atomically(paths.config, config.to_json())
    runs.take_requests(paths)
    # With its checkpoint folder moved away, an old name stands for a new run.
    leader = Leader(
        paths, config, env, cluster, record, output, fresh=fold(paths).launched and record.attempt < 0, secret=secret
    )
    if not config.checkpoint_dir:
        output.say(f"checkpoints go to {paths.checkpoints}. If this machine can be replaced, give --checkpoint-dir")
    leader.run()
    return leader.exit_code
