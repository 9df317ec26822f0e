"""Watching a run from a terminal, and what signals then mean."""

import signal
from contextlib import closing
from functools import partial
from typing import NoReturn

import typer

from tflaunch.backends import registry
from tflaunch.runs import following
from tflaunch.store import runs
from tflaunch.store.summary import EXIT_CODES, Summary
from tflaunch.ui.lending import Lender
from tflaunch.ui.watch import watch
from tflaunch.wire.events import Event


class Viewer:
    """Shows a run. It is made before the run starts, so that an early Ctrl-C is not lost."""

    def __init__(self) -> None:
        self._stops, self._hung_up = following.StopSignals(), False
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_hung_up", True))

    def follow(self, follower: following.RunFollower, *, from_start: bool, detach: bool = False) -> NoReturn:
        paths, name = follower.paths, follower.paths.root.name
        if detach:
            queued = registry.of(paths) is not None  # it may wait for days
            summary = following.wait(paths, lambda now: queued or now.state == "running" or self._stops.count > 0)
            if not summary.ended and not self._stops.count:
                where = "has been submitted" if queued else "runs in the background, and needs this machine to stay up"
                print(f"tflaunch: {name} {where}.")
                print(f"tflaunch: watch it with `tflaunch attach {name}`, or stop it with `tflaunch down {name}`.")
                raise typer.Exit

        def poll() -> tuple[Summary, list[Event]]:
            self._stops.pass_on(partial(following.stop, paths))
            return follower.poll()

        with closing(Lender(paths, partial(following.stop, paths, force=False))) as lender:
            lender.offer()
            summary = watch(paths.root, poll, from_start=from_start, detached=lambda: self._hung_up, lender=lender)
        if summary.ended:
            runs.wait_for_processes(paths)
        raise typer.Exit(EXIT_CODES.get(summary.state, 0))
