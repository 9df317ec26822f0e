"""`worker`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Annotated

import typer

from tflaunch.cli import options
from tflaunch.runs.flags import Flags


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
