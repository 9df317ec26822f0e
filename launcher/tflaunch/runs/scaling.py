"""Changing a live run's size."""

import os

from tflaunch import text
from tflaunch.backends import registry
from tflaunch.errors import UsageError, cannot
from tflaunch.runs.following import RunFollower, outcome
from tflaunch.store import runs, stored
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import EXIT_CODES
from tflaunch.wire.events import Scale


def scale(paths: RunPaths, workers: int) -> tuple[int, str]:
    """Ask for the size and wait. Returns the exit code, and what has come of the request."""
    name, follower = paths.root.name, RunFollower(paths)
    if (summary := follower.poll()[0]).ended:
        raise UsageError(f"{name} has {summary.state}. Use `tflaunch restart {name} --workers {workers}`.")
    if summary.raw:
        raise UsageError(f"{name} runs under --raw, so it has no checkpoints and would start over.")
    config = stored.config(paths)
    if config.search:
        raise UsageError(f"{name} is part of a search. Use `tflaunch down`, then `restart --workers {workers}`.")
    if config.external:
        raise UsageError(f"{name} has the size that its TF_CONFIG gives it.")
    if (backend := registry.named(config.scheduler)) and backend.FIXED_SIZE:
        raise UsageError(f"{backend.FIXED_SIZE}. Use `tflaunch down {name}`, then `restart --workers {workers}`.")
    request: Scale = {"type": "scale", "workers": workers, "id": os.urandom(8).hex()}
    with cannot(f"leave the request in {paths.requests}"):
        runs.request(paths, request)
    return _await_size(follower, request)


def _await_size(follower: RunFollower, request: Scale) -> tuple[int, str]:
    wanted, taken, launched = text.plural(request["workers"], "worker"), False, False
    for summary, events in follower.updates():
        if summary.ended:
            break
        for event in events:
            launched |= taken and event["type"] == "attempt"
            if event["type"] == "request":
                later = event["request"]
                if later["type"] != "scale":
                    return EXIT_CODES["stopped"], f"is being stopped, so it does not go to {wanted}"
                if taken and later["workers"] != request["workers"]:
                    return 1, f"does not go to {wanted}, because a later `scale` has asked for {later['workers']}"
                taken |= later == request
        if summary.workers and all(worker.state != "starting" for worker in summary.workers):
            if len(summary.workers) == request["workers"]:
                return 0, f"now has {wanted}"
            if launched:
                return 1, f"goes on with {len(summary.workers)} of {wanted}, until its lost hosts are back"
    return EXIT_CODES[summary.state], outcome(summary)
