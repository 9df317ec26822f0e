"""Keeping a search's runs going: the chief first, and the searchers for as long as it has trials to hand out."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tflaunch import text
from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs import following, relatives, starting
from tflaunch.runs.pool import Job, Pool, Update
from tflaunch.runs.roster import Roster
from tflaunch.runs.seating import seated
from tflaunch.store import runs, stored
from tflaunch.store.files import try_lock, write_atomically
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.store.supervision import already_running
from tflaunch.wire.events import Event, notice
from tflaunch.wire.reports import Searching
from tflaunch.wire.settings import Search

POLL_INTERVAL = 0.05
LEAVING_TIME = 5.0  # for searchers to end by themselves after the chief


class Runner:
    """`poll` does all that is due, and tells of the chief as a `RunFollower` would, with the searchers' news added."""

    def __init__(
        self, base: RunConfig, env: dict[str, str], say: Callable[[str], None], paths: RunPaths | None
    ) -> None:
        assert base.search
        self._base, self._env, self._search, self._say = base, env, base.search, say
        self._news: list[Event] = []
        self._is_watched = False
        if paths:
            self._claim(paths)
        # A new search finds the project on the hosts as it is here, and one that goes on as it has left it.
        visit = replace(base, name=runs.likely_name(base), search=base.search if paths else None)
        self._roster = Roster(visit, env, self._tell, survey=True)
        self._count = base.workers or self._roster.capacity(base.cores)
        self._roster.lay_out(self._count, base.cores)
        self._stops = following.StopSignals()
        signal.signal(signal.SIGHUP, lambda *_: None)  # the search outlives its terminal, as a sweep does
        self._chiefs, self._searchers = Pool(1, self._roster, self._tell), Pool(0, self._roster, self._tell)
        self._numbers: dict[Job, int] = {}
        self._dismissed: set[Job] = set()
        self._serving: Searching | None = None  # the chief's word, on which the present searchers were started
        self._last_cause = ""
        self._deserted_at, self._is_stopping = 0.0, False
        self._begin(paths)
        self._is_watched = True

    def _tell(self, message: str) -> None:
        self._news.append(notice(message, "info")) if self._is_watched else self._say(message)

    def _claim(self, paths: RunPaths) -> None:
        """It lasts as long as this command."""
        if try_lock(paths.search_guard) is None:
            raise already_running(paths)

    def _begin(self, paths: RunPaths | None) -> None:
        if is_new := paths is None:
            host = self._roster.seating.first_seat()
            assert host
            paths = starting.start(self._chiefs_config([host]), self._env)
            self._claim(paths)
            with cannot(f"write in {paths.root}"):
                write_atomically(paths.search, self._base.to_json())
        assert paths
        self.paths, self._summary = paths, following.summarize(paths)
        job = Job(paths, self._restart_chief, takes_seat=False)
        if is_new or not self._summary.ended:
            self._chiefs.adopt(job, from_start=is_new)
        else:
            self._chiefs.waiting.append(job)
            self._chiefs.start_next()
        for left in filter(runs.is_supervised, relatives.searchers(paths)):  # an earlier command may have left some
            self._searchers.adopt(Job(left, partial(self._start_searcher, 0)))
        self._searchers.stop(force=True)

    def _is_ours(self, paths: RunPaths) -> bool:
        with suppress(UsageError):
            return (search := stored.config(paths).search) is not None and search.id == self._search.id
        return False

    # Each run's settings

    def _config(self, hosts: list[HostConfig], search: Search) -> RunConfig:
        return replace(seated(self._base, hosts), workers=1, search=search)

    def _chiefs_config(self, hosts: list[HostConfig]) -> RunConfig:
        search, name = replace(self._search, hosts=self._roster.seating.hosts_in_use), hosts[0].name
        if (network := self._roster.findings.network) and len(self._roster.findings.hosts) > 1:
            if name not in network.addresses:
                problem = network.problems.get(name, "it was not there when the search began")
                raise UsageError(f"{name} cannot be the chief of the search: {problem}.")
            search = replace(search, address=network.addresses[name], peers=network.peers, port_range=self._base.ports)
        return self._config(hosts, search)

    def _restart_chief(self, hosts: list[HostConfig] | None, *, fresh: bool) -> None:
        assert hosts
        kept, new = stored.config(self.paths), self._chiefs_config(hosts)
        if kept.hosts[0].name != hosts[0].name and self._base.has_remote_hosts:
            self._tell(f"the files of the trials so far were on {kept.hosts[0].name}, so KerasTuner would start over")
        starting.restart(self.paths, replace(kept, args=new.args, hosts=hosts, search=new.search), fresh=fresh)

    def _start_searcher(self, number: int, hosts: list[HostConfig] | None, *, fresh: bool) -> None:
        chief, paths = stored.config(self.paths), runs.named(f"{self.paths.root.name}.{number}")
        assert hosts and chief.search and self._serving
        is_apart = self._base.has_remote_hosts and hosts[0].name != chief.hosts[0].name
        folder = "" if is_apart else self._serving["folder"]
        search = replace(chief.search, searcher=number, ports=self._serving["ports"], chiefs_folder=folder)
        config = replace(self._config(hosts, search), name=paths.root.name, checkpoint_dir=None, own_folder=is_apart)
        if self._is_ours(paths):
            kept = stored.config(paths)
            starting.restart(paths, replace(config, token=kept.token, generation=kept.generation), fresh=True)
        else:
            starting.start(config, self._env)
        with suppress(OSError):
            os.utime(self.paths.config)  # so that a command without a name takes the chief

    # The rounds

    def poll(self) -> tuple[Summary, list[Event]]:
        self._stops.pass_on(self._stop)
        events: list[Event] = []
        for update in self._chiefs.poll():
            self._summary = update.summary
            events += update.events
        for update in self._searchers.poll():
            self._take(update)
        try:
            self._chiefs.start_next()
            self._follow_chief()
            while not self._stops.count and self._searchers.start_next():
                pass
        except UsageError as error:
            self._fail(str(error))
        summary = self._summary
        if not self._chiefs.is_busy:
            summary = self._conclude()
        elif summary.ended:  # on its way to another host
            summary = replace(summary, state="recovering", message="")
        events, self._news = [*events, *self._news], []
        return summary, events

    def _stop_searchers(self) -> None:
        self._serving, self._is_stopping = None, True
        self._searchers.stop(force=True)

    def _stop(self, *, force: bool) -> None:
        self._stop_searchers()
        self._chiefs.stop(force=force)

    def _fail(self, reason: str) -> None:
        self._stop_searchers()
        self._chiefs.waiting.clear()
        if self._chiefs.is_busy:
            runs.request(self.paths, {"type": "abort", "message": reason})
        else:
            self._news.append(notice(reason))

    def _follow_chief(self) -> None:
        word = None if self._summary.ended or self._is_stopping else self._summary.search
        if word and word["stage"] == "over":
            self._searchers.waiting.clear()
            for job in self._searchers.live:
                if self._numbers.get(job) not in word["joined"] and job not in self._dismissed:
                    self._dismissed.add(job)  # it is still on its way to the search
                    following.stop(job.paths, force=True)
        elif self._serving and word != self._serving:
            self._serving = None
            if not self._summary.ended:
                self._searchers.stop(force=True)
        elif word and not self._searchers.is_busy:
            self._launch(word)

    def _launch(self, word: Searching) -> None:
        if self._serving:  # all have ended. The chief's last word may be on its way.
            self._deserted_at = self._deserted_at or time.monotonic()
            if time.monotonic() - self._deserted_at > LEAVING_TIME:
                self._fail(f"no searcher is left{self._last_cause}")
            return
        self._serving, self._searchers = word, Pool(self._count, self._roster, self._tell)
        self._deserted_at, self._last_cause = 0.0, ""
        name = self.paths.root.name
        self._tell(f"{word['library']}: starting {text.plural(self._count, 'searcher')}. See `tflaunch logs {name}.1`")
        for number in range(1, self._count + 1):
            job = Job(runs.named(f"{name}.{number}"), partial(self._start_searcher, number), cores=self._base.cores)
            self._numbers[job] = number
            self._searchers.waiting.append(job)

    def _take(self, update: Update) -> None:
        summary = update.summary
        if not self._serving or update.job in self._dismissed:
            return
        for event in update.events:
            if event["type"] == "failure" or (event["type"] == "notice" and event.get("level") != "info"):
                self._news.append(notice(f"{summary.name}: {event['message']}"))
            elif event["type"] == "attempt" and event["restart"]:
                self._tell(f"{summary.name} is replaced, and the other searchers go on")
        if update.is_over and summary.state == "failed":
            self._last_cause = (
                f". {summary.name}: {summary.failures[-1].message if summary.failures else summary.message}"
            )
            self._news.append(notice(f"{summary.name} is given up: {summary.message}"))
        elif update.is_over and summary.state == "stopped":  # by `tflaunch down`
            self._stop(force=False)

    def _conclude(self) -> Summary:
        deadline = time.monotonic() + LEAVING_TIME * (self._summary.state == "succeeded")
        self._searchers.waiting.clear()
        while self._searchers.is_busy:
            if time.monotonic() >= deadline:
                deadline = float("inf")
                self._searchers.stop(force=True)
            list(self._searchers.poll())
            self._searchers.waiting.clear()
            time.sleep(POLL_INTERVAL)
        if self._summary.state == "succeeded" and not self._summary.has_searched:
            said = "the script called neither KerasTuner's `search` nor Optuna's `optimize`, so it ran once, alone"
            self._news.append(notice(said))
        return self._summary
