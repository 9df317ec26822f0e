"""`attach`, `wait`, `down` and `scale`."""

from __future__ import annotations

import os
import time
from typing import Annotated

import typer

from tflaunch import text
from tflaunch.cli import options
from tflaunch.cli.watching import Watcher, wait_until
from tflaunch.config.values import MAX_WORKERS
from tflaunch.errors import UsageError
from tflaunch.store import runs, stored
from tflaunch.store.summary import EXIT_CODES, Summary
from tflaunch.wire.protocol import Message


def _outcome(summary: Summary) -> str:
    return f"{summary.state} at step {summary.step:,}" + f": {summary.message}" * bool(summary.message)


def _print_outcome(summary: Summary) -> None:
    print(text.printable(f"tflaunch: {summary.name} {_outcome(summary)}"))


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
    follower = runs.Follower(paths)
    if (summary := follower.poll()[0]).ended:
        raise UsageError(f"{name} has {summary.state}. Use `tflaunch restart {name} --workers {workers}`.")
    if summary.raw:
        raise UsageError(f"{name} runs under --raw, so it has no checkpoints and would start over.")
    config = stored.config(paths)
    if config.external:
        raise UsageError(f"{name} has the size that its TF_CONFIG gives it.")
    if config.scheduler == "kubernetes":
        raise UsageError(f"a Job has a fixed size. Use `tflaunch down {name}`, then `restart --workers {workers}`.")
    request = {"type": "scale", "workers": workers, "id": os.urandom(8).hex()}
    try:
        runs.request(paths, request)
    except OSError as error:
        raise UsageError(f"cannot leave the request in {paths.requests}: {error.strerror}.") from None
    code, outcome = _await_size(follower, request)
    print(text.printable(f"tflaunch: {name} {outcome}"))
    raise typer.Exit(code)


def _await_size(follower: runs.Follower, request: Message) -> tuple[int, str]:
    """The exit code, and what has come of the request."""
    wanted, taken, launched = text.plural(request["workers"], "worker"), False, False
    while True:
        summary, events = follower.poll()
        if summary.ended:
            runs.wait_for_processes(follower.paths)
            return EXIT_CODES[summary.state], _outcome(summary)
        for event in events:
            launched |= taken and event["type"] == "attempt"
            if event["type"] == "request":
                later = event["request"]
                if later["type"] == "stop":
                    return EXIT_CODES["stopped"], f"is being stopped, so it does not go to {wanted}"
                if taken and later["workers"] != request["workers"]:
                    return 1, f"does not go to {wanted}, because a later `scale` has asked for {later['workers']}"
                taken |= later == request
        if summary.workers and all(worker.state != "starting" for worker in summary.workers):
            if len(summary.workers) == request["workers"]:
                return 0, f"now has {wanted}"
            if launched:
                return 1, f"goes on with {len(summary.workers)} of {wanted}, until its lost hosts are back"
        time.sleep(0.05)
