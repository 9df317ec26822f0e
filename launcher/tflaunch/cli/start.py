"""`up`, `restart` and `worker`."""

import os
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tflaunch.api.run import Run
from tflaunch.cli import options, tuning
from tflaunch.runs.flags import Flags, Workers
from tflaunch.store import runs

_ARGS = "script arguments"


@options.with_flags(but=options.WORKER_ONLY)
def up(
    flags: Flags,
    detach: options.Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and start nothing.")] = False,
) -> None:
    """Start a run and watch it. Everything after SCRIPT goes to the script untouched."""
    from tflaunch.api import launching
    from tflaunch.cli.watching import Viewer
    from tflaunch.runs import following, plan, settings
    from tflaunch.ui.printer import Printer

    config, environment = settings.resolve(flags)
    if dry_run:
        Printer().write(plan.describe(config, environment))
        return
    viewer = Viewer()
    paths = launching.start(config, environment).paths
    viewer.follow(following.RunFollower(paths, cached=False), from_start=True, detach=detach)


class WithScriptArguments(TyperCommand):
    """Keeps what follows `--` for the script. It is None without a `--`, and may be empty with one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[_ARGS] = args[at + 1 :] if "--" in args else None
        return super().parse_args(ctx, args[:at])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS...]"]


def restart(
    context: typer.Context,
    name: options.Name = None,
    workers: Workers = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the run's checkpoints and train from the start.")
    ] = False,
    detach: options.Detach = False,
) -> None:
    """Continue a run from its last checkpoint, with the script as it is now. ARGS replace the script's arguments."""
    from tflaunch.cli.watching import Viewer
    from tflaunch.runs import following

    args = context.meta[_ARGS]
    if not name and args in [[paths.root.name] for paths in runs.all_runs()]:  # `restart -- NAME` names a run
        name, args = args[0], None
    paths = (run := Run(name)).paths
    if paths.search.exists():
        tuning.resume(paths, args, workers, fresh=fresh, detach=detach)
    viewer = Viewer()
    follower = following.RunFollower(paths)  # from before the restart, so that none of its events is missed
    run.restart(args, workers=workers, fresh=fresh)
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
    new_args: Annotated[
        bool, typer.Option("--new-args", help="Go on from the checkpoints, though the script's arguments have changed.")
    ] = False,
    flags: Flags,
) -> None:
    """Be one worker under a TF_CONFIG that another system made."""
    from tflaunch.backends.external.cluster import parse
    from tflaunch.backends.external.start import work
    from tflaunch.runs.settings import find_spec, given_seed, resolve

    group = parse(os.environ.get("TF_CONFIG"), rank)
    spec = find_spec(flags.cluster)
    config, environment = resolve(replace(flags, name=name, env=secret_env), local=True, spec=spec)
    config.has_new_args = new_args
    raise typer.Exit(work(config, environment, group, seed=given_seed(flags, spec), events=events))
