"""`worker`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from tflaunch.cli import options


def worker(
    script: options.Script,
    args: options.Args = None,
    name: Annotated[
        str | None, typer.Option(help="Only checkpoints of this name are resumed. Default: the script's.")
    ] = None,
    seed: options.Seed = None,
    checkpoint_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", parser=options.path, help="A folder that outlives rank 0's machine.")
    ] = None,
    checkpoint_every: options.CheckpointEvery = None,
    checkpoint_keep: Annotated[int | None, typer.Option(min=1, help="How many checkpoints to keep.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="This worker's rank, in place of TF_CONFIG's task.")] = None,
    cluster: options.Cluster = None,
    python: options.Python = None,
    gpus: options.Gpus = None,
    cores: options.Cores = None,
    max_restarts: options.MaxRestarts = None,
    hang_timeout: options.HangTimeout = None,
    secret_env: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Mask this variable's value in messages. Repeatable.")
    ] = None,
    events: Annotated[bool, typer.Option("--events", help="Also print the journal's events, for a program.")] = False,
    raw: options.Raw = False,
    input: options.Input = None,
    no_guard: options.NoGuard = False,
    no_gradient_check: options.NoGradientCheck = False,
    local_batchnorm: options.LocalBatchnorm = False,
    allow_untested_keras: options.AllowUntestedKeras = False,
) -> None:
    """Be one worker under a TF_CONFIG that another system made."""
    given = dict(locals())
    from tflaunch.backends.external.cluster import parse
    from tflaunch.backends.external.start import work
    from tflaunch.runs.settings import Flags, resolve

    group = parse(os.environ.get("TF_CONFIG"), rank)
    config, environment = resolve(Flags.among({**given, "env": secret_env}), local=True)
    raise typer.Exit(work(config, environment, group, seed=seed, events=events))
