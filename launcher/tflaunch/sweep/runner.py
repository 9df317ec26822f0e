"""Running a sweep's points, one after another or side by side, each from where it stands."""

import shutil
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import following, starting
from tflaunch.runs.pool import Job, Pool, Update
from tflaunch.runs.roster import Roster
from tflaunch.runs.seating import seated
from tflaunch.store import runs, stored
from tflaunch.store.summary import EXIT_CODES, Summary
from tflaunch.sweep import exports, record, results, sources
from tflaunch.sweep.grid import Point
from tflaunch.sweep.planning import SweepPlan
from tflaunch.wire.events import Event

POLL_INTERVAL = 0.05
MAX_JOBS = 100  # that `auto` has in a scheduler's queue at once, since each must be asked after
WRITE_PAUSE = 0.01  # seconds for each point. Writing all rows after every point would grow with the square.


class View(Protocol):
    def say(self, message: str) -> None: ...

    def begin(self, point: Point, action: str, hosts: list[HostConfig] | None) -> None: ...

    def update(self, point: Point, summary: Summary, events: list[Event]) -> None: ...

    def end(self, row: results.Row, outcome: results.Results) -> None: ...

    def refresh(self, outcome: results.Results) -> None: ...


class Runner:
    def __init__(self, plan: SweepPlan, view: View, output: Path | None) -> None:
        self._plan, self._sweep, self._view = plan, plan.sweep, view
        self.files = exports.destinations(plan.sweep, output)
        self.results = results.gather(plan.sweep)
        self._points: dict[Job, Point] = {}
        self._write_at: float | None = None
        self._written_at = 0.0
        self._error: UsageError | None = None

    def run(self) -> int:
        """The exit code."""
        for point in self._sweep.started():
            self._check_owner(point)
        self._pool = self._make_pool()
        stops = following.StopSignals()
        # The sweep outlives its terminal, as a run does. Unlike SIG_IGN, a handler is not handed down to workers.
        signal.signal(signal.SIGHUP, lambda *_: None)
        self._write()
        self._enrol()
        try:
            while self._pool.is_busy:
                stops.pass_on(self._pool.stop)
                for update in self._pool.poll():
                    self._take(update)
                if not stops.is_pending and not self._start_next() and self._pool.is_busy:
                    time.sleep(POLL_INTERVAL)
                self._view.refresh(self.results)
                if self._write_at is not None and time.monotonic() >= self._write_at:
                    self._write()
        finally:
            self._write()
        if self._error:
            raise self._error
        is_cut_short = self._pool.is_stopping and self.results.state != "succeeded"
        return EXIT_CODES["stopped" if is_cut_short else self.results.state]

    def _make_pool(self) -> Pool:
        plan, say, roster = self._plan, self._view.say, None
        left = [row.point for row in self.results.rows if row.state != "succeeded"]
        limit = min(plan.parallel or (MAX_JOBS if plan.base.scheduler else len(left)), len(left))
        if plan.parallel != 1 and left and not plan.base.scheduler:
            configs = [plan.config(point) for point in left]
            widest = max(config.workers or 1 for config in configs)
            cores = max(config.cores or 0 for config in configs) or None
            roster = Roster(replace(plan.base, name=self._sweep.name), plan.env, say)
            seats = limit * widest if plan.parallel else min(limit * widest, max(widest, roster.capacity(cores)))
            roster.lay_out(seats, cores)
            limit = min(limit, seats // min(config.workers or 1 for config in configs))
        if limit > 1:
            say(f"up to {limit} points run at a time")
        self._sweep.parallel = max(self._sweep.parallel, limit)
        self._sweep.save()
        return Pool(limit, roster, say)

    def _enrol(self) -> None:
        for row in self.results.rows:
            if row.state == "succeeded":
                continue
            point, config = row.point, self._plan.config(row.point)
            job = Job(self._sweep.run(point), partial(self._start, point), config.workers or 1, config.cores)
            self._points[job] = point
            if row.is_live:
                self._view.begin(point, "waiting for", None)
                self._pool.adopt(job)
            else:
                self._pool.waiting.append(job)

    def _take(self, update: Update) -> None:
        point = self._points[update.job]
        self._view.update(point, update.summary, update.events)
        if not update.is_over:
            self.results.rows[point.number - 1].follow(update.summary)
            return
        row = self.results.rows[point.number - 1] = results.row(self._sweep, point)
        self._write_at = self._written_at + WRITE_PAUSE * len(self.results.rows)
        self._view.end(row, self.results)
        if row.state == "stopped" and not self._pool.is_stopping:  # by `tflaunch down`
            self._pool.stop(force=False)

    def _start_next(self) -> bool:
        """After a refusal no more points start, and those that run are seen to their end."""
        try:
            return self._pool.start_next()
        except UsageError as error:
            self._error = error
            self._pool.waiting.clear()
            return False

    def _write(self) -> None:
        for row in self.results.rows:
            if row.is_live and not self._pool.is_busy:  # it was on its way to another host
                self.results.rows[row.point.number - 1] = results.row(self._sweep, row.point)
        exports.write(self.results, self.files)
        self._write_at, self._written_at = None, time.monotonic()

    def _start(self, point: Point, hosts: list[HostConfig] | None, *, fresh: bool) -> None:
        paths, config = self._sweep.run(point), self._plan.config(point)
        config = seated(config, hosts) if hosts else config
        self._check_sources()
        if not record.has_started(paths):
            self._view.begin(point, "starting", hosts)
            shutil.rmtree(paths.root, ignore_errors=True)  # a sweep that was killed as it started the point leaves one
            starting.start(config, {**self._plan.env, **point.environment})
            return
        kept = self._check_owner(point)
        if following.summarize(paths).state == "succeeded" and not fresh:  # someone has restarted it by hand
            return
        self._view.begin(point, "resuming", hosts)
        runs.wait_for_processes(paths)
        kept.hosts, kept.ports, kept.workers = config.hosts, config.ports, config.workers
        kept.min_workers, kept.own_folder = config.min_workers, kept.own_folder or self._plan.parallel != 1
        kept.max_restarts, kept.hang_timeout = config.max_restarts, config.hang_timeout
        starting.restart(paths, kept, fresh=fresh)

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
