"""Reading a run from outside, waiting for it, and stopping it."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.backends import registry
from tflaunch.errors import DamagedFile, RunDeleted
from tflaunch.store import runs
from tflaunch.store.journal import JournalReader, fold
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.wire.events import Event, state_event

RECAP_TIME = 3.0


class RunFollower:
    """Reads a run. One whose supervisor has gone without a last word has failed, unless a scheduler knows better."""

    def __init__(self, paths: RunPaths, *, cached: bool = True) -> None:
        self.paths = paths
        self._reader = JournalReader(paths, cached=cached)
        self._inodes = self._identify()

    def poll(self) -> tuple[Summary, list[Event]]:
        # The lock comes first: a supervisor that has let go of it has written its last event.
        supervised = runs.is_supervised(self.paths)
        events = self._read()
        if not supervised and not self._reader.summary.ended:
            message = f"the supervisor was killed, or the machine went down (see {self.paths.supervisor_log})"
            state = backend.look(self.paths) if (backend := registry.of(self.paths)) else state_event("failed", message)
            events += self._read()  # a scheduler takes time to answer
            if state and not (summary := self._reader.summary).ended:
                summary.apply({**state, "time": summary.updated})
        return self._reader.summary, events

    def updates(self, interval: float = 0.05) -> Iterator[tuple[Summary, list[Event]]]:
        """Poll until the run has ended. The last update comes once its processes are gone."""
        while not (update := self.poll())[0].ended:
            yield update
            time.sleep(interval)
        runs.wait_for_processes(self.paths)
        yield update

    def _identify(self) -> set[tuple[Path, int]]:
        """A deletion takes these in any order, and a new run of the same name has others. A lock may be replaced."""
        found = set()
        for path in (self.paths.journal, self.paths.internal, self.paths.supervisor_lock):
            with suppress(FileNotFoundError):
                found.add((path, path.stat().st_ino * (path != self.paths.supervisor_lock)))
        return found

    def _read(self, deadline: float | None = None) -> list[Event]:
        events, name, deadline = [], self.paths.root.name, deadline or time.monotonic() + RECAP_TIME
        with suppress(FileNotFoundError):
            events = self._reader.read()
        if not self._inodes <= self._identify():
            raise RunDeleted(f"{name} is gone: {runs.DELETED} ({self.paths.root}). A run that is still live then ends.")
        if self._reader.summary.name:
            return events
        if runs.is_supervised(self.paths) and time.monotonic() < deadline:  # its supervisor is about to recap
            time.sleep(0.1)
            return events + self._read(deadline)
        raise DamagedFile(
            f"{self.paths.journal} is missing, empty or damaged, so the state of {name} is not known. "
            f"`tflaunch restart {name}` continues it from its checkpoints."
        )


def summarize(paths: RunPaths) -> Summary:
    return RunFollower(paths).poll()[0]


def outcome(summary: Summary) -> str:
    return f"{summary.state} at step {summary.step:,}" + f": {summary.message}" * bool(summary.message)


def wait(paths: RunPaths, until: Callable[[Summary], bool] = lambda _: False) -> Summary:
    """Wait for the condition, or else for the run's end."""
    return next(summary for summary, _ in RunFollower(paths).updates() if summary.ended or until(summary))


def wait_or_stop(paths: RunPaths) -> Summary:
    """Wait for a run that only serves this command, and stop it if the wait is interrupted."""
    try:
        return wait(paths)
    except BaseException:
        stop(paths, force=True)
        runs.wait_for_processes(paths)
        raise


def stop(paths: RunPaths, *, force: bool) -> None:
    """Ask the run to stop, after a checkpoint unless `force` is set. It does not wait."""
    backend = registry.of(paths)
    if runs.is_supervised(paths) or (backend and not (paths.journal.exists() and fold(paths).ended)):
        runs.request_stop(paths, force=force)
    if backend:
        backend.stop(paths, force=force)


class StopSignals:
    """Counts SIGINT and SIGTERM from now on. The first asks a run to stop, and a second forces it to."""

    def __init__(self) -> None:
        self.count = self._passed_on = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "count", self.count + 1))

    @property
    def is_pending(self) -> bool:
        return self._passed_on < self.count

    def pass_on(self, stop_with: Callable[..., None]) -> None:
        """Call `stop_with(force=...)`, if a signal has come since the last time."""
        if self.is_pending:
            self._passed_on = self.count
            stop_with(force=self.count > 1)
