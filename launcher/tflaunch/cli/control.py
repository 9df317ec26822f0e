"""`attach`, `wait`, `down` and `scale`."""

from typing import Annotated

import typer

from tflaunch import text
from tflaunch.api.run import Run
from tflaunch.cli import options
from tflaunch.config.values import MAX_WORKERS
from tflaunch.errors import RunFailed
from tflaunch.store import runs


def attach(name: options.Name = None) -> None:
    """Watch a run again. Ctrl-C stops the run; closing the terminal does not."""
    from tflaunch.cli.watching import Viewer
    from tflaunch.runs.following import RunFollower

    Viewer().follow(RunFollower(runs.find(name)), from_start=False)


def wait(name: options.Name = None) -> None:
    """Block until the run ends, and exit as `up` would."""
    status = Run(name).wait(quiet=True)
    if status.state == "failed" and status.failures:
        text.say(status.failures[-1]["message"])
    text.say(status.outcome)
    raise typer.Exit(status.exit_code or 0)


def down(
    name: options.Name = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a checkpoint. The logs get each stack.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process on any host."""
    text.say(Run(name).down(now=now).outcome)


def scale(
    name: options.RequiredName,
    workers: Annotated[int, typer.Option("-n", "--workers", min=1, max=MAX_WORKERS, help="The new worker count.")],
) -> None:
    """Change a live run's size without losing a step."""
    try:
        status = Run(name).scale(workers)
    except RunFailed as failure:
        text.say(str(failure))
        raise typer.Exit(failure.exit_code) from None
    text.say(f"{name} now has {text.plural(workers, 'worker')}" if status.exit_code is None else status.outcome)
