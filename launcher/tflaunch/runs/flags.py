"""The options that go into a run's settings. Each is declared once, for all the commands that take it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from tflaunch.config.values import MAX_SEED, MAX_WORKERS, check_path


def path(given: str | Path) -> Path:
    """The parser of every option that takes a file or a folder."""
    try:
        return Path(check_path(str(given)))
    except ValueError as error:
        raise BadParameter(str(error)) from None


Workers = Annotated[
    int | None,
    Option("-n", "--workers", min=1, max=MAX_WORKERS, help="Worker count. Default: one per GPU, else one per host."),
]
Cluster = Annotated[
    Path | None,
    Option("-c", "--cluster", metavar="FILE", parser=path, help="The spec. Default: ./cluster.yaml if it exists."),
]
Gpus = Annotated[str | None, Option(metavar="LIST|none", help="The GPUs to divide among local workers.")]
Collectives = Annotated[
    str | None,
    Option(
        metavar="auto|nccl|ring", help="How GPUs exchange. Default: auto, which takes NCCL if a trial of it passes."
    ),
]
Python = Annotated[
    str | None,
    Option(
        metavar="PATH", help="The local workers' interpreter. Default: the active environment if it has TensorFlow."
    ),
]


@dataclass
class Flags:
    script: Annotated[str, Argument(help="The training script or notebook, or with -m the module.", show_default=False)]
    args: Annotated[list[str] | None, Argument(help="Passed to the script untouched.", show_default=False)] = None
    workers: Workers = None
    cluster: Cluster = None
    python: Python = None
    gpus: Gpus = None
    collectives: Collectives = None
    shares: Annotated[
        str | None,
        Option(metavar="even|auto|3,1", help="Each worker's part of a batch. Default: even. auto goes by their speed."),
    ] = None
    compress: Annotated[
        str | None,
        Option(metavar="none|bf16", help="bf16 halves the gradients on the wire, and is not exact. Default: none."),
    ] = None
    cores: Annotated[int | None, Option(min=1, help="Cores for each worker. Default: an equal share.")] = None
    name: Annotated[str | None, Option(help="The run's name. Default: the script's, with a number.")] = None
    max_restarts: Annotated[
        int | None, Option(min=0, help="Automatic restarts allowed. Default: any number, while they make progress.")
    ] = None
    min_workers: Annotated[int | None, Option(min=1, help="Go on with this few workers when hosts are lost.")] = None
    hang_timeout: Annotated[
        str | None,
        Option(
            metavar="DURATION", help="No progress for this long is a failure. Default: from the step time, 60s or more."
        ),
    ] = None
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", parser=path, help="A folder that outlives rank 0's machine.")
    ] = None
    checkpoint_every: Annotated[
        str | None, Option(metavar="30s|100steps|epoch", help="Checkpoint interval. Default: from a checkpoint's cost.")
    ] = None
    checkpoint_keep: Annotated[int | None, Option(min=1, help="How many checkpoints to keep.")] = None
    seed: Annotated[
        int | None, Option(min=0, max=MAX_SEED, help="The run's seed. Default: drawn once and recorded.")
    ] = None
    env: Annotated[
        list[str] | None,
        Option(metavar="KEY[=VALUE]", help="Set a variable for the workers. A bare KEY forwards yours. Repeatable."),
    ] = None
    raw: Annotated[bool, Option("--raw", help="Only set TF_CONFIG, supervise and restart.")] = False
    input: Annotated[
        str | None,
        Option(
            metavar="slice|shard|own",
            help="slice: cut each batch by rows (exact, the default). shard: each worker reads only its part of a "
            "tf.data pipeline. own: the script already gives each worker its own data.",
        ),
    ] = None
    no_guard: Annotated[bool, Option("--no-guard", help="Do not compare the workers' batches and weights.")] = False
    no_gradient_check: Annotated[
        bool, Option("--no-gradient-check", help="Train even a model whose mathematics cannot be cut by rows.")
    ] = False
    local_batchnorm: Annotated[
        bool, Option("--local-batchnorm", help="Normalise each worker's rows on their own: faster, and not exact.")
    ] = False
    allow_untested_keras: Annotated[
        bool, Option("--allow-untested-keras", help="Run under a Keras version outside the tested range.")
    ] = False
