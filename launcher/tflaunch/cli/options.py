"""Arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tflaunch.config.values import MAX_WORKERS, check_path
from tflaunch.store import runs


def _run_names(incomplete: str) -> list[str]:
    return [paths.root.name for paths in runs.all_runs() if paths.root.name.startswith(incomplete)]


def path(given: str | Path) -> Path:
    """The parser of every option that takes a file or a folder."""
    try:
        return Path(check_path(str(given)))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


_NAME = typer.Argument(metavar="NAME", autocompletion=_run_names, help="The run.", show_default=False)
RequiredName = Annotated[str, _NAME]
Name = Annotated[str | None, typer.Argument(autocompletion=_run_names, help="The run. Default: the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
Script = Annotated[str, typer.Argument(help="The training script.", show_default=False)]
Args = Annotated[list[str] | None, typer.Argument(help="Passed to the script untouched.", show_default=False)]
Workers = Annotated[
    int | None,
    typer.Option(
        "-n", "--workers", min=1, max=MAX_WORKERS, help="Worker count. Default: one per GPU, else one per host."
    ),
]
Cluster = Annotated[
    Path | None,
    typer.Option(
        "-c", "--cluster", metavar="FILE", parser=path, help="The spec. Default: ./cluster.yaml if it exists."
    ),
]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="The local workers' interpreter. Default: the active environment if it has TensorFlow."
    ),
]
Gpus = Annotated[str | None, typer.Option(metavar="LIST|none", help="The GPUs to divide among local workers.")]
Cores = Annotated[int | None, typer.Option(min=1, help="Cores for each worker. Default: an equal share.")]
Seed = Annotated[
    int | None, typer.Option(min=0, max=2**32 - 1, help="The run's seed. Default: drawn once and recorded.")
]
Env = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY[=VALUE]", help="Set a variable for the workers. A bare KEY forwards yours. Repeatable."),
]
MaxRestarts = Annotated[
    int | None, typer.Option(min=0, help="Automatic restarts allowed. Default: any number, while they make progress.")
]
MinWorkers = Annotated[int | None, typer.Option(min=1, help="Go on with this few workers when hosts are lost.")]
HangTimeout = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="No progress for this long is a failure. Default: from the step time, 60s or more."
    ),
]
CheckpointEvery = Annotated[
    str | None,
    typer.Option(metavar="30s|100steps|epoch", help="Checkpoint interval. Default: from a checkpoint's cost."),
]
Raw = Annotated[bool, typer.Option("--raw", help="Only set TF_CONFIG, supervise and restart.")]
Input = Annotated[
    str | None,
    typer.Option(
        metavar="slice|shard|own",
        help="slice: cut each batch by rows (exact, the default). shard: each worker reads only its part of a "
        "tf.data pipeline. own: the script already gives each worker its own data.",
    ),
]
NoGuard = Annotated[bool, typer.Option("--no-guard", help="Do not compare the workers' batches and weights.")]
NoGradientCheck = Annotated[
    bool, typer.Option("--no-gradient-check", help="Train even a model whose mathematics cannot be cut by rows.")
]
LocalBatchnorm = Annotated[
    bool, typer.Option("--local-batchnorm", help="Normalise each worker's rows on their own: faster, and not exact.")
]
AllowUntestedKeras = Annotated[
    bool, typer.Option("--allow-untested-keras", help="Run under a Keras version outside the tested range.")
]
