"""Copying rank 0's events into the local journal, and what a watcher must remember for the one after it."""

import json
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from tflaunch.backends.kubernetes import events
from tflaunch.backends.kubernetes.output import Cursor
from tflaunch.backends.kubernetes.submission import Submission
from tflaunch.errors import DamagedFile
from tflaunch.store import stored
from tflaunch.store.files import write_atomically
from tflaunch.store.journal import JournalWriter
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import ENDED
from tflaunch.supervisor.recorder import Recorder
from tflaunch.wire.events import Event


@dataclass
class Memory:
    launch: int
    cursors: dict[str, Cursor] = field(default_factory=dict)  # by the pod's uid
    verdict: list[str] | None = None  # rank 0's last state and message. The run ends only once the logs are in.
    stop: str | None = None  # why the run is stopping
    force: bool = False


class Relay:
    def __init__(self, paths: RunPaths, launch: Submission) -> None:
        self._paths, self._launch, self._file = paths, launch, paths.internal / "kubernetes-watcher.json"
        self.secrets: list[str] = list(stored.env(paths).values())
        self.journal = JournalWriter(paths)
        self.append = Recorder(self.journal, self.secrets).append
        self.summary = self.journal.summary
        self.memory, self._saved = self._recall(), b""
        self._relayed = self._last_origin()
        self._domain = re.compile(rf"(?<=[0-9])\.{launch.name}(:[0-9]+)?")

    def _recall(self) -> Memory:
        with suppress(OSError, DamagedFile):
            if (memory := stored.load(self._file, Memory, "")).launch == self._launch.number:
                return memory
        return Memory(self._launch.number)

    def _last_origin(self) -> dict[str, list[int]]:
        """The journal itself says how far it got, since a watcher can be killed between writing it and `save`."""
        origins = {}
        with open(self._paths.journal, "rb") as journal:
            for found in filter(None, map(re.compile(rb'"origin":\["([^"]+)",([0-9]+),([0-9]+)\]}$').search, journal)):
                origins[found[1]] = found
        return {pod.decode(): [int(found[2]), int(found[3])] for pod, found in origins.items()}

    def save(self) -> None:
        if (data := json.dumps(asdict(self.memory)).encode()) != self._saved and not self.journal.is_deleted:
            with suppress(OSError):
                write_atomically(self._file, data)
                self._saved = data

    def take(self, event: Event, cursor: Cursor) -> None:
        if cursor.rank != 0:
            return
        if event["type"] == "attempt":
            self.memory.verdict = None
        elif event["type"] == "state":
            self.memory.verdict = [event["state"], event.get("message", "")] if event["state"] in ENDED else None
            if self.memory.verdict or self.memory.stop is not None:
                return
        if cursor.place <= self._relayed.get(cursor.pod, []):
            return
        if any(rank >= len(self.summary.workers) for rank in events.ranks(event)):
            return  # the cluster had discarded the line that began this attempt
        copy = json.loads(self._domain.sub("", json.dumps(event)))  # a pod's host name says all
        if "attempt" in copy:
            copy["attempt"] += self._launch.first_attempt
        # The pod's clock is not ours, and yet its time matters for what happened while nobody watched.
        copy["time"] = round(max(self.summary.updated, min(copy.get("time", time.time()), time.time())), 3)
        copy.pop("origin", None)
        copy["origin"] = [cursor.pod, *cursor.place]  # last in the line, where `_last_origin` looks
        self.append(copy)

    def close(self) -> None:
        self.save()
        self.journal.close()
