"""Running a sweep's points one after another, each from where it stands."""

import shutil
import signal
from pathlib import Path
from typing import Protocol

from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import following, starting
from tflaunch.store import runs, stored
from tflaunch.store.summary import EXIT_CODES, Summary
from tflaunch.sweep import exports, record, results, sources
from tflaunch.sweep.grid import Point
from tflaunch.sweep.planning import SweepPlan
from tflaunch.wire.events import Event

POLL_INTERVAL = 0.1


class View(Protocol):
    def begin(self, point: Point, action: str) -> None: ...

    def update(self, summary: Summary, events: list[Event]) -> None: ...

    def end(self, row: results.Row) -> None: ...


class Runner:
    def __init__(self, plan: SweepPlan, view: View, output: Path | None) -> None:
        self._plan, self._sweep, self._view = plan, plan.sweep, view
        self.files = exports.destinations(plan.sweep, output)
        self.results = results.gather(plan.sweep)

    def run(self) -> int:
        """The exit code."""
        self._stops = following.StopSignals()
        # The sweep outlives its terminal, as a run does. Unlike SIG_IGN, a handler is not handed down to workers.
        signal.signal(signal.SIGHUP, lambda *_: None)
        for point in self._sweep.started():
            self._check_owner(point)
        exports.write(self.results, self.files)
        # A live point comes first, since one that ran beside it would spoil the times of both.
        rows = sorted(self.results.rows, key=lambda row: not row.is_live)
        for point in [row.point for row in rows if row.state != "succeeded"]:
            if self._stops.count:
                return EXIT_CODES["stopped"]
            self._run_point(point)
            row = self.results.rows[point.number - 1] = results.row(self._sweep, point)
            exports.write(self.results, self.files)
            self._view.end(row)
            if row.state == "stopped" or (self._stops.count and row.state == "failed"):  # by `tflaunch down` too
                return EXIT_CODES["stopped"]
        return EXIT_CODES[self.results.state]

    def _run_point(self, point: Point) -> None:
        paths, config = self._sweep.run(point), self._plan.config(point)
        if not record.has_started(paths):
            self._check_sources()
            self._view.begin(point, "starting")
            shutil.rmtree(paths.root, ignore_errors=True)  # a sweep that was killed as it started the point leaves one
            starting.start(config, {**self._plan.env, **point.environment})
            self._follow(following.RunFollower(paths, cached=False))
            return
        kept = self._check_owner(point)
        follower = following.RunFollower(paths)
        summary = follower.poll()[0]
        if not summary.ended:
            self._view.begin(point, "waiting for")
        elif summary.state != "succeeded":
            self._check_sources()
            self._view.begin(point, "resuming")
            runs.wait_for_processes(paths)
            kept.workers, kept.min_workers = config.workers, config.min_workers
            kept.max_restarts, kept.hang_timeout = config.max_restarts, config.hang_timeout
            starting.restart(paths, kept, fresh=False)
        self._follow(follower)

    def _follow(self, follower: following.RunFollower) -> None:
        for summary, events in follower.updates(POLL_INTERVAL):
            self._view.update(summary, events)
            if not summary.ended:
                self._stops.pass_on(follower.paths)

    def _check_sources(self) -> None:
        if edited := sources.edited(self._sweep.sources, sources.digests(self._sweep.script)):
            raise UsageError(
                f"{', '.join(edited)} changed during the sweep {self._sweep.name}, so its points would not compare. "
                f"Undo that and type the command again to continue. The results so far are in {self.files[0]}."
            )

    def _check_owner(self, point: Point) -> RunConfig:
        paths = self._sweep.run(point)
        kept, wanted = stored.config(paths), self._plan.config(point)
        if (kept.args, kept.cores, kept.training.seed) != (wanted.args, wanted.cores, wanted.training.seed):
            advice = f"Move {paths.root}, or pick another --name."
            raise UsageError(f"the run {paths.root.name} is not this sweep's. {advice}")
        return kept
