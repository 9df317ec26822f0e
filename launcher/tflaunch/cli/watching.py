"""Watching a run from a terminal, and what signals then mean."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from tflaunch.store import runs, schedulers
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import EXIT_CODES, Event, Summary


def wait_until(paths: RunPaths, condition: Callable[[Summary], bool]) -> Summary:
    """Also returns when the run ends."""
    follower = runs.Follower(paths)
    while not ((summary := follower.poll()[0]).ended or condition(summary)):
        time.sleep(0.05)
    if summary.ended:
        runs.wait_for_processes(paths)
    return summary


class Watcher:
    """Made before the run starts, so that an early Ctrl-C is not lost."""

    def __init__(self) -> None:
        self._stops = self._sent = 0
        self._hung_up = False
        signal.signal(signal.SIGINT, self._on_stop)
        signal.signal(signal.SIGTERM, self._on_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_hung_up", True))

    def _on_stop(self, *_: Any) -> None:
        self._stops += 1

    def follow(self, follower: runs.Follower, *, from_start: bool, detach: bool = False) -> NoReturn:
        from tflaunch.ui.watch import watch

        paths, name = follower.paths, follower.paths.root.name
        if detach:
            queued = schedulers.of(paths) is not None  # it may wait for days
            summary = wait_until(paths, lambda summary: queued or summary.state == "running" or bool(self._stops))
            if not summary.ended and not self._stops:
                where = "has been submitted" if queued else "runs in the background, and needs this machine to stay up"
                print(f"tflaunch: {name} {where}.")
                print(f"tflaunch: watch it with `tflaunch attach {name}`, or stop it with `tflaunch down {name}`.")
                raise typer.Exit

        def poll() -> tuple[Summary, list[Event]]:
            if self._sent < self._stops:
                self._sent = self._stops
                runs.stop(paths, force=self._sent > 1)
            return follower.poll()

        summary = watch(paths.root, poll, from_start=from_start, detached=lambda: self._hung_up)
        if summary.ended:
            runs.wait_for_processes(paths)
        raise typer.Exit(EXIT_CODES.get(summary.state, 0))
