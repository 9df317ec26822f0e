"""Continuing a run at the user's word, perhaps with other arguments for its script."""

from dataclasses import replace

from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import settings, starting
from tflaunch.store.paths import RunPaths
from tflaunch.wire import targets


def restart(paths: RunPaths, args: list[str] | None, workers: int | None, *, fresh: bool) -> None:
    """With `args`, even a run that has succeeded goes on, as it must to train for more epochs."""
    if paths.search.exists():
        raise UsageError(f"{paths.root.name} is a search. Continue it with `tflaunch restart {paths.root.name}`.")
    config = _with_args(settings.for_restart(paths, workers), args)
    starting.restart(paths, config, fresh=fresh, may_extend=args is not None)


def _with_args(config: RunConfig, args: list[str] | None) -> RunConfig:
    if args is None:
        return config
    if targets.kind(config.script) == "function":
        raise UsageError(f"{config.name} runs a function, which keeps the arguments that it was launched with.")
    if config.own_folder:
        raise UsageError(f"{config.name} is a point of a sweep, whose results stand for its arguments. Use `up`.")
    return replace(config, args=args, has_new_args=True)
