"""`attach`, `wait`, `down` and `scale`."""

from typing import Annotated

import typer

from tflaunch import text
from tflaunch.cli import options
from tflaunch.config.values import MAX_WORKERS
from tflaunch.store import runs
from tflaunch.store.summary import EXIT_CODES


def attach(name: options.Name = None) -> None:
    """Watch a run again. Ctrl-C stops the run; closing the terminal does not."""
    from tflaunch.cli.watching import Viewer
    from tflaunch.runs.following import RunFollower

    Viewer().follow(RunFollower(runs.find(name)), from_start=False)


def wait(name: options.Name = None) -> None:
    """Block until the run ends, and exit as `up` would."""
    from tflaunch.runs import following

    summary = following.wait(runs.find(name))
    if summary.state == "failed" and summary.failures:
        text.say(summary.failures[-1].message)
    text.say(f"{summary.name} {following.outcome(summary)}")
    raise typer.Exit(EXIT_CODES[summary.state])


def down(
    name: options.Name = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a checkpoint. The logs get each stack.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process on any host."""
    from tflaunch.runs import following

    paths = runs.find(name)
    following.stop(paths, force=now)
    summary = following.wait(paths)
    text.say(f"{summary.name} {following.outcome(summary)}")


def scale(
    name: options.RequiredName,
    workers: Annotated[int, typer.Option("-n", "--workers", min=1, max=MAX_WORKERS, help="The new worker count.")],
) -> None:
    """Change a live run's size without losing a step."""
    from tflaunch.runs import scaling

    code, outcome = scaling.scale(runs.find(name), workers)
    text.say(f"{name} {outcome}")
    raise typer.Exit(code)
