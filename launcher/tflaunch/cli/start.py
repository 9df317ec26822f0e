"""`up` and `restart`."""

from __future__ import annotations

from typing import Annotated

import typer

from tflaunch.cli import options
from tflaunch.store import runs, schedulers


def up(
    script: options.Script,
    args: options.Args = None,
    workers: options.Workers = None,
    cluster: options.Cluster = None,
    python: options.Python = None,
    gpus: options.Gpus = None,
    cores: options.Cores = None,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: the script's, with a number.")] = None,
    detach: options.Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and start nothing.")] = False,
    max_restarts: options.MaxRestarts = None,
    min_workers: options.MinWorkers = None,
    hang_timeout: options.HangTimeout = None,
    checkpoint_every: options.CheckpointEvery = None,
    seed: options.Seed = None,
    env: options.Env = None,
    raw: options.Raw = False,
    input: options.Input = None,
    no_guard: options.NoGuard = False,
    no_gradient_check: options.NoGradientCheck = False,
    local_batchnorm: options.LocalBatchnorm = False,
    allow_untested_keras: options.AllowUntestedKeras = False,
) -> None:
    """Start a run and watch it. Everything after SCRIPT goes to the script untouched."""
    given = dict(locals())
    from tflaunch.cli.watching import Watcher
    from tflaunch.runs import plan, spawn
    from tflaunch.runs.settings import Flags, resolve

    config, environment = resolve(Flags.among(given))
    if dry_run:
        from tflaunch.ui.printer import Printer

        Printer().write(
            (schedulers.named(config.scheduler) if config.scheduler else plan).describe(config, environment)
        )
        return
    watcher = Watcher()
    watcher.follow(runs.Follower(spawn.start(config, environment), cached=False), from_start=True, detach=detach)


def restart(
    name: options.Name = None,
    workers: options.Workers = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the run's checkpoints and train from the start.")
    ] = False,
    detach: options.Detach = False,
) -> None:
    """Continue a failed or stopped run from its last checkpoint, with the script as it is now."""
    from tflaunch.cli.watching import Watcher
    from tflaunch.runs import spawn
    from tflaunch.runs.settings import stored

    paths, watcher = runs.find(name), Watcher()
    follower = runs.Follower(paths)  # from before the restart, so that none of its events is missed
    spawn.restart(paths, stored(paths, workers), fresh=fresh)
    watcher.follow(follower, from_start=True, detach=detach)
