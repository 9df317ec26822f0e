"""`attach`, `wait`, `down` and `scale`."""

from __future__ import annotations

from typing import Annotated

import typer

from tflaunch import text
from tflaunch.cli import options
from tflaunch.cli.watching import Watcher, wait_until
from tflaunch.errors import UsageError
from tflaunch.spec.config import RunConfig
from tflaunch.spec.values import MAX_WORKERS
from tflaunch.store import runs
from tflaunch.store.summary import EXIT_CODES, Summary


def _print_outcome(summary: Summary) -> None:
    why = f": {summary.message}" if summary.message else ""
    print(text.printable(f"tflaunch: {summary.name} {summary.state} at step {summary.step:,}{why}"))


def attach(name: options.Name = None) -> None:
    """Watch a run again. Ctrl-C stops the run; closing the terminal does not."""
    Watcher().follow(runs.Follower(runs.find(name)), from_start=False)


def wait(name: options.Name = None) -> None:
    """Block until the run ends, and exit as `up` would."""
    summary = wait_until(runs.find(name), lambda _: False)
    if summary.state == "failed" and summary.failures:
        print(text.printable(f"tflaunch: {summary.failures[-1].message}"))
    _print_outcome(summary)
    raise typer.Exit(EXIT_CODES[summary.state])


def down(
    name: options.Name = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a checkpoint.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process on any host."""
    paths = runs.find(name)
    runs.stop(paths, force=now)
    _print_outcome(wait_until(paths, lambda _: False))


def scale(
    name: options.RequiredName,
    workers: Annotated[int, typer.Option("-n", "--workers", min=1, max=MAX_WORKERS, help="The new worker count.")],
) -> None:
    """Change a live run's size without losing a step."""
    paths = runs.find(name)
    if (summary := runs.summarize(paths)).ended:
        raise UsageError(f"{name} has {summary.state}. Use `tflaunch restart {name} --workers {workers}`.")
    if summary.raw:
        raise UsageError(f"{name} runs under --raw, so it has no checkpoints and would start over.")
    config = RunConfig.from_json(paths.config.read_bytes())
    if config.external:
        raise UsageError(f"{name} has the size that its TF_CONFIG gives it.")
    if config.scheduler == "kubernetes":
        raise UsageError(f"a Job has a fixed size. Use `tflaunch down {name}`, then `restart --workers {workers}`.")
    runs.request(paths, {"type": "scale", "workers": workers})
    summary = wait_until(
        paths, lambda now: len(now.workers) == workers and all(w.state != "starting" for w in now.workers)
    )
    if summary.ended:
        _print_outcome(summary)
        raise typer.Exit(EXIT_CODES[summary.state])
    print(f"tflaunch: {name} now has {text.plural(workers, 'worker')}")
