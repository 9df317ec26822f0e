"""`verify` and `doctor`."""

from __future__ import annotations

import functools
import json
import signal
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tflaunch import text
from tflaunch.cli import options
from tflaunch.config.values import MAX_WORKERS
from tflaunch.wire.protocol import ALLREDUCE_PROGRAM


def verify(
    script: options.Script,
    args: options.Args = None,
    workers: Annotated[
        int, typer.Option("-n", "--workers", min=2, max=MAX_WORKERS, help="Workers, all on this machine.")
    ] = 2,
    steps: Annotated[int, typer.Option(min=1, help="The script is ended after this many.")] = 20,
    cluster: options.Cluster = None,
    python: options.Python = None,
    gpus: options.Gpus = None,
    seed: options.Seed = None,
    env: options.Env = None,
    input: options.Input = None,
    no_guard: options.NoGuard = False,
    no_gradient_check: options.NoGradientCheck = False,
    local_batchnorm: options.LocalBatchnorm = False,
    allow_untested_keras: options.AllowUntestedKeras = False,
) -> None:
    """Train in one process and on N workers, compare the weights, and say where they first differ."""
    given = dict(locals())
    from tflaunch.runs.settings import Flags, resolve
    from tflaunch.ui.verdicts import print_verdict
    from tflaunch.verify import trials, verdict

    config, environment = resolve(Flags.among(given), local=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tflaunch-verify-") as folder:

        @functools.cache
        def run(count: int, nudge: int, purpose: str) -> trials.Trial:
            print(f"tflaunch: training: {purpose}", flush=True)
            return trials.run_trial(config, environment, Path(folder), count, steps, nudge)

        result = verdict.judge(run, workers)
    print_verdict(result)
    raise typer.Exit(0 if result.agrees else 1)


def doctor(cluster: options.Cluster = None, python: options.Python = None, as_json: options.Json = False) -> None:
    """Check every host that `up` would use, and say how to mend what is wrong."""
    from tflaunch.doctor.checks import examine
    from tflaunch.runs.settings import Flags, resolve
    from tflaunch.ui.diagnosis import print_checks

    config, environment = resolve(Flags(ALLREDUCE_PROGRAM, cluster=cluster, python=python))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tflaunch-doctor-") as folder:
        say = (lambda _: None) if as_json else lambda message: print(text.printable(f"tflaunch: {message}"), flush=True)
        checks = examine(config, environment, Path(folder), say)
    works = all(check.status != "failed" for check in checks)
    if as_json:
        print(json.dumps({"ok": works, "checks": [asdict(check) for check in checks]}, indent=2))
    else:
        print_checks(checks, works)
    raise typer.Exit(0 if works else 1)
