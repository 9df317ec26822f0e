"""Ordinary runs side by side. A free seat takes the next at once, and one whose host is lost goes on elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tflaunch.config.run import HostConfig
from tflaunch.errors import UsageError
from tflaunch.runs import following
from tflaunch.runs.roster import Roster
from tflaunch.store import runs, stored
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.supervisor.policy.decision import FILES_LOST, HOST_WAIT
from tflaunch.supervisor.policy.hosts import GIVE_UP
from tflaunch.wire.events import Event

MAX_MOVES = 5  # of one run from hosts on which it could not start


class Start(Protocol):
    def __call__(self, hosts: list[HostConfig] | None, *, fresh: bool) -> None:
        """Start the run or continue it. Without `hosts` it has all of them, or a scheduler places it."""


@dataclass(eq=False)
class Job:
    paths: RunPaths
    start: Start
    workers: int = 1
    cores: int | None = None
    takes_seat: bool = True
    moves: int = 0
    needs_fresh_start: bool = False


@dataclass
class _Live:
    follower: following.RunFollower
    hosts: list[HostConfig]
    earlier_failures: int = 0
    cut_off_at: float | None = None
    is_moving: bool = False


@dataclass
class Update:
    job: Job
    summary: Summary
    events: list[Event]
    is_over: bool = False  # the run has ended, and the pool will not start it again


class Pool:
    def __init__(self, limit: int, roster: Roster | None, say: Callable[[str], None]) -> None:
        self._limit, self._roster, self._say = limit, roster, say
        self.waiting: deque[Job] = deque()
        self._live: dict[Job, _Live] = {}
        self._stuck_since: float | None = None
        self.is_stopping = False

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._live)

    @property
    def live(self) -> list[Job]:
        return list(self._live)

    def adopt(self, job: Job, *, from_start: bool = False) -> None:
        """Follow a run that has been started already."""
        hosts = stored.config(job.paths).hosts
        self._live[job] = _Live(
            following.RunFollower(job.paths, cached=False) if from_start else _follower(job.paths)[0], hosts
        )
        if self._roster and job.takes_seat:
            self._roster.seating.occupy(hosts)

    def stop(self, *, force: bool) -> None:
        self.waiting.clear()
        self.is_stopping = True
        for job in self._live:
            following.stop(job.paths, force=force)

    def poll(self) -> Iterator[Update]:
        for job, live in list(self._live.items()):
            summary, events = live.follower.poll()
            if not summary.ended:
                self._watch_hosts(job, live, summary)
                yield Update(job, summary, events)
                continue
            runs.wait_for_processes(job.paths)
            del self._live[job]
            if self._roster and job.takes_seat:
                self._roster.seating.give_back(live.hosts)
            if goes_on := not self.is_stopping and self._must_move(job, live, summary):
                self.waiting.appendleft(job)
            yield Update(job, summary, events, is_over=not goes_on)

    def start_next(self) -> bool:
        """Start one that waits, if there is room. One at a time, so that a signal is heeded in between."""
        if self._roster:
            self._roster.attend()
        if not self.waiting or len(self._live) >= self._limit:
            return False
        tried: set[int] = set()
        for job in self.waiting:
            if job.workers not in tried:
                tried.add(job.workers)
                if (hosts := self._seat(job)) or not self._roster:
                    self.waiting.remove(job)
                    self._start(job, hosts)
                    return True
        self._wait_for_hosts()
        return False

    def _seat(self, job: Job) -> list[HostConfig] | None:
        if not self._roster:
            return None
        if job.takes_seat:
            return self._roster.seating.take(job.workers, job.cores)
        return [host] if (host := self._roster.seating.first_seat()) else None

    def _start(self, job: Job, hosts: list[HostConfig] | None) -> None:
        follower, failures = _follower(job.paths) if job.paths.has_events else (None, 0)
        job.start(hosts, fresh=job.needs_fresh_start)
        self._live[job] = _Live(follower or following.RunFollower(job.paths, cached=False), hosts or [], failures)
        self._stuck_since, job.needs_fresh_start = None, False

    def _wait_for_hosts(self) -> None:
        if self._live or not self._roster:
            return
        self._stuck_since = self._stuck_since or time.monotonic()
        if time.monotonic() - self._stuck_since > GIVE_UP:
            lost = ", ".join(sorted(self._roster.seating.lost))
            raise UsageError(f"too few hosts are left without {lost}. Type the command again once they are back.")

    def _watch_hosts(self, job: Job, live: _Live, summary: Summary) -> None:
        """A run waits for its lost host. Where other hosts can take it, it is not left to wait for long."""
        last = summary.failures[-1] if summary.failures else None
        if not last or (last.kind, last.attempt, summary.state) != ("host_lost", summary.attempt, "recovering"):
            live.cut_off_at = None
            return
        live.cut_off_at = live.cut_off_at or time.monotonic()
        lost = [host.name for host in live.hosts if not host.is_local and last.host in (None, host.name)]
        if not live.is_moving and time.monotonic() - live.cut_off_at > HOST_WAIT and self._do_without(job, lost):
            live.is_moving = True
            following.stop(job.paths, force=True)

    def _must_move(self, job: Job, live: _Live, summary: Summary) -> bool:
        if summary.state == "succeeded":
            lost = [host.name for host in live.hosts if f"{host.name} {FILES_LOST}" in summary.notices]
            job.needs_fresh_start = self._do_without(job, lost)
            return job.needs_fresh_start
        if live.is_moving or summary.state != "failed" or job.moves >= MAX_MOVES:
            return live.is_moving
        job.moves += 1
        to_blame = [one.host for one in summary.failures[live.earlier_failures :][-1:] if one.kind == "startup"]
        return self._do_without(job, [host.name for host in live.hosts if host.name in to_blame and not host.is_local])

    def _do_without(self, job: Job, lost: list[str]) -> bool:
        if not (self._roster and lost and self._roster.seating.size(without=lost) >= job.workers):
            return False
        self._roster.lose(lost)
        self._say(f"{job.paths.root.name} goes on elsewhere, without {', '.join(lost)}")
        return True


def _follower(paths: RunPaths) -> tuple[following.RunFollower, int]:
    """One that is past the events so far, and the number of failures among those."""
    follower = following.RunFollower(paths)
    return follower, len(follower.poll()[0].failures)
