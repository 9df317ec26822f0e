"""`up`, `restart` and `worker`."""

import os
from dataclasses import replace
from typing import Annotated

import typer

from tflaunch.cli import options, tuning
from tflaunch.runs.flags import Flags, Workers
from tflaunch.store import runs


@options.with_flags(but=options.WORKER_ONLY)
def up(
    flags: Flags,
    detach: options.Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and start nothing.")] = False,
) -> None:
    """Start a run and watch it. Everything after SCRIPT goes to the script untouched."""
    from tflaunch.cli.watching import Viewer
    from tflaunch.runs import following, plan, settings, starting
    from tflaunch.ui.printer import Printer

    config, environment = settings.resolve(flags)
    if dry_run:
        Printer().write(plan.describe(config, environment))
        return
    viewer = Viewer()
    paths = starting.start(config, environment)
    viewer.follow(following.RunFollower(paths, cached=False), from_start=True, detach=detach)


def restart(
    name: options.Name = None,
    workers: Workers = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the run's checkpoints and train from the start.")
    ] = False,
    detach: options.Detach = False,
) -> None:
    """Continue a failed or stopped run from its last checkpoint, with the script as it is now."""
    from tflaunch.cli.watching import Viewer
    from tflaunch.runs import following, settings, starting

    paths = runs.find(name)
    if paths.search.exists():
        tuning.resume(paths, workers, fresh=fresh, detach=detach)
    viewer = Viewer()
    follower = following.RunFollower(paths)  # from before the restart, so that none of its events is missed
    starting.restart(paths, settings.for_restart(paths, workers), fresh=fresh)
    viewer.follow(follower, from_start=True, detach=detach)


@options.with_flags(but=("workers", "name", "min_workers", "env"))
def worker(
    *,
    name: Annotated[
        str | None, typer.Option(help="Only checkpoints of this name are resumed. Default: the script's.")
    ] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="This worker's rank, in place of TF_CONFIG's task.")] = None,
    secret_env: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Mask this variable's value in messages. Repeatable.")
    ] = None,
    events: Annotated[bool, typer.Option("--events", help="Also print the journal's events, for a program.")] = False,
    flags: Flags,
) -> None:
    """Be one worker under a TF_CONFIG that another system made."""
    from tflaunch.backends.external.cluster import parse
    from tflaunch.backends.external.start import work
    from tflaunch.runs.settings import resolve

    group = parse(os.environ.get("TF_CONFIG"), rank)
    config, environment = resolve(replace(flags, name=name, env=secret_env), local=True)
    raise typer.Exit(work(config, environment, group, seed=flags.seed, events=events))
