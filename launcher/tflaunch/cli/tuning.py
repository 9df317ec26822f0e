"""`tune`, and `restart` of a search."""

from dataclasses import replace
from typing import Annotated, NoReturn

import typer

from tflaunch.cli import options
from tflaunch.config.run import RunConfig
from tflaunch.config.values import MAX_WORKERS
from tflaunch.errors import UsageError
from tflaunch.runs.flags import Flags
from tflaunch.store.paths import RunPaths

_SEARCHERS = "How many searchers. Default: one for each GPU, else for each core."
_OF_GROUPS = ("collectives", "shares", "compress", "min_workers", "input", "no_guard", "no_gradient_check")


@options.with_flags(but=("workers", "raw", "local_batchnorm", *_OF_GROUPS, *options.WORKER_ONLY))
def tune(
    *,
    searchers: Annotated[int | None, typer.Option("-n", "--workers", min=1, max=MAX_WORKERS, help=_SEARCHERS)] = None,
    flags: Flags,
) -> None:
    """Run a KerasTuner or Optuna script as independent searchers, each training its trials alone."""
    from tflaunch.tune import planning

    _watch(*planning.request(replace(flags, workers=searchers)), None)


def resume(paths: RunPaths, args: list[str] | None, searchers: int | None, *, fresh: bool, detach: bool) -> NoReturn:
    from tflaunch.runs import following, settings
    from tflaunch.tune import planning

    name = paths.root.name
    if detach:
        raise UsageError(f"{name} is a search, which needs this command to stay. Leave out --detach.")
    if fresh or (summary := following.summarize(paths)).state == "succeeded":
        raise UsageError(
            f"{name} is a search, and only one that is unfinished goes on. Start anew with `tflaunch tune`."
        )
    if args is not None and not summary.ended:
        raise UsageError(f"{name} is still running with its arguments. Stop it first, with `tflaunch down {name}`.")
    settings.for_restart(paths, None)
    _watch(*planning.kept(paths, searchers, args), paths)


def _watch(config: RunConfig, env: dict[str, str], paths: RunPaths | None) -> NoReturn:
    from tflaunch.store.summary import EXIT_CODES
    from tflaunch.tune.runner import Runner
    from tflaunch.ui.printer import Printer
    from tflaunch.ui.screens import Screen
    from tflaunch.ui.watch import watch

    runner = Runner(config, env, Screen(Printer()).say, paths)
    raise typer.Exit(EXIT_CODES[watch(runner.paths.root, runner.poll, from_start=True, detached=lambda: False).state])
