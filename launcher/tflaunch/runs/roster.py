"""The hosts of a sweep or a search: preparing them once, laying out their seats, and taking back those that return."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from tflaunch.agent import machine
from tflaunch.config import placement
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import visiting
from tflaunch.runs.seating import Seating, capacity
from tflaunch.runs.visiting import Findings, Found
from tflaunch.supervisor.connection import version_mismatch

RETRY_PAUSES = 5.0, 120.0  # between two visits to the lost hosts. It doubles after each.

Say = Callable[[str], None]


class Roster:
    def __init__(self, config: RunConfig, env: dict[str, str], say: Say, *, survey: bool = False) -> None:
        self._config, self._env, self._say = config, env, say
        if all(host.is_local for host in config.hosts):
            here = machine.inspect({**os.environ, **env})
            if missing := placement.missing_gpus(config.hosts[0], here):
                raise UsageError(f"this machine {missing}. Correct its `gpus`.")
            self.findings = Findings({config.hosts[0].name: Found(here, machine.memory())})
        else:
            self.findings = visiting.look_at(config, env, say, survey=survey)
        self._reference = next(iter(self.findings.hosts.items()), None)
        self._check(self.findings)
        faults = [f"{name} cannot be used: {reason}" for name, reason in self.findings.faults.items()]
        if not self.findings.hosts:
            raise UsageError(f"{faults[0]}.")
        for fault in faults:
            say(f"warning: {fault}. The other hosts take its work")
        self._answers: queue.SimpleQueue[Findings] = queue.SimpleQueue()
        self._pause, self._is_visiting = RETRY_PAUSES[0], False
        self._due = time.monotonic() + self._pause

    def capacity(self, cores: int | None) -> int:
        usable = [host for host in self._config.hosts if host.name in self.findings.hosts]
        hosts = [host for host in usable if not host.spare] or usable
        return sum(capacity(host, self.findings.hosts[host.name], cores) for host in hosts)

    def lay_out(self, seats: int, cores: int | None) -> None:
        self.seating = Seating(self._config.hosts, self.findings.hosts, seats, cores)
        for warning in self.seating.warnings:
            self._say(f"warning: {warning}")

    def lose(self, names: Iterable[str]) -> None:
        self.seating.lost.update(names)
        self._due = time.monotonic() + self._pause

    def attend(self) -> None:
        """Call often. It never waits."""
        with suppress(queue.Empty):
            findings = self._answers.get_nowait()
            self._check(findings)
            for name, found in findings.hosts.items():
                self._say(f"{name} is back")
                self.seating.admit(name, found)
            self._pause, self._is_visiting = min(RETRY_PAUSES[1], 2 * self._pause), False
            self._due = time.monotonic() + self._pause
        if self.seating.lost and not self._is_visiting and time.monotonic() >= self._due:
            self._is_visiting = True
            lost = replace(self._config, hosts=[host for host in self._config.hosts if host.name in self.seating.lost])
            threading.Thread(target=self._visit, args=[lost], daemon=True).start()

    def _visit(self, config: RunConfig) -> None:
        findings = Findings({})
        with suppress(OSError, UsageError):
            findings = visiting.look_at(config, self._env, lambda _: None)
        self._answers.put(findings)

    def _check(self, findings: Findings) -> None:
        """Results from other versions would not compare."""
        for name, found in list(findings.hosts.items()):
            assert self._reference
            if reason := version_mismatch(found.versions, self._reference[0], self._reference[1].versions):
                findings.faults[name] = reason
                del findings.hosts[name]
