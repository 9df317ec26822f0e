"""The `kubectl logs` processes that fetch the pods' output."""

import math
import os
import select
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tflaunch.backends.kubernetes.kubectl import Kubectl, KubectlError
from tflaunch.backends.kubernetes.manifests import CONTAINER
from tflaunch.backends.kubernetes.output import Cursor, PodOutput
from tflaunch.backends.kubernetes.status import Pod

# An evicted pod takes its log with it, so only following is sure to get its last lines. But each kubectl
# costs tens of MiB, so higher ranks are fetched in turns.
FOLLOWED_RANKS = 16
FETCHES_AT_ONCE = 4
FETCH_INTERVAL = 30.0
RETRY_INTERVAL = 2.0
SILENCE = 60.0  # a connection can die unnoticed, as while a laptop sleeps
SILENCE_AFTER_END = 10.0
LAST_TRIES = 3


@dataclass
class _Stream:
    process: subprocess.Popen[bytes]
    output: PodOutput
    uid: str
    follows: bool
    is_last: bool
    began_at: list[int]
    heard: float = field(default_factory=time.monotonic)

    def fileno(self) -> int:
        assert self.process.stdout
        return self.process.stdout.fileno()

    def close(self, patience: float = 0.0) -> int:
        with self.process:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
            self.process.kill()
        return self.process.returncode


class Streams:
    """At most one for each rank, so that a pod's events come before those of the pod that replaces it."""

    def __init__(self, kubectl: Kubectl, cursors: dict[str, Cursor], output_of: Callable[[Cursor], PodOutput]) -> None:
        self._kubectl, self._cursors, self._output_of = kubectl, cursors, output_of
        self._open: dict[int, _Stream] = {}
        self._closed_at: dict[str, float] = {}
        self._tries: Counter[tuple[str, bool]] = Counter()  # fruitless ones in a row, before and after a pod's end
        self._pods: list[Pod] = []

    def unread(self) -> list[Pod]:
        return [pod for pod in self._pods if pod.has_output and not self._cursors[pod.uid].complete]

    @property
    def drained(self) -> bool:
        return not self._open and not self.unread()

    @property
    def caught_up(self) -> bool:
        """Whether each pod has been fetched to its end once."""
        return all(pod.uid in self._closed_at for pod in self.unread())

    def track(self, pods: list[Pod]) -> None:
        self._pods = pods
        for pod in pods:
            self._cursors.setdefault(pod.uid, Cursor(pod.name, pod.rank))
        present = {pod.uid for pod in pods} | {stream.uid for stream in self._open.values()}
        for uid in self._cursors.keys() - present:
            del self._cursors[uid]

    def start(self, *, follow: bool) -> None:
        oldest = {pod.rank: pod for pod in reversed(self.unread())}
        for pod in sorted(oldest.values(), key=lambda pod: (self._closed_at.get(pod.uid, 0), pod.rank)):
            if pod.rank in self._open:
                continue
            follows = follow and pod.rank < FOLLOWED_RANKS and not pod.ended
            if not follows and sum(not stream.follows for stream in self._open.values()) >= FETCHES_AT_ONCE:
                continue
            if time.monotonic() >= self._closed_at.get(pod.uid, -math.inf) + self._pause(pod, follows):
                self._start(pod, follows)

    def _pause(self, pod: Pod, follows: bool) -> float:
        if not (follows or pod.ended or pod.leaving):
            return FETCH_INTERVAL
        return RETRY_INTERVAL if self._tries[pod.uid, pod.ended] or not (follows or pod.ended) else 0.0

    def _start(self, pod: Pod, follows: bool) -> None:
        output = self._output_of(self._cursors[pod.uid])
        options = [f"--container={CONTAINER}", "--timestamps", *output.since, *["--follow"] * follows]
        with suppress(KubectlError):  # the next poll fails in the same way, and tells of it
            process = self._kubectl.start("logs", pod.name, *options)
            self._open[pod.rank] = _Stream(process, output, pod.uid, follows, pod.ended, output.cursor.place)

    def pump(self, timeout: float) -> bool:
        """Returns whether a pod that was followed seems to have ended."""
        ready = select.select(list(self._open.values()), [], [], timeout)[0]
        running, changed = {pod.uid for pod in self._pods if not pod.ended}, False
        for rank, stream in list(self._open.items()):
            if stream in ready and (data := os.read(stream.fileno(), 2**16)):
                stream.heard = time.monotonic()
                stream.output.feed(data)
                continue
            patience = SILENCE if stream.uid in running else SILENCE_AFTER_END
            if stream in ready or time.monotonic() - stream.heard > patience:
                changed |= self._end(self._open.pop(rank), at_end=stream in ready)
        return changed

    def _end(self, stream: _Stream, *, at_end: bool) -> bool:
        whole, uid = stream.close(RETRY_INTERVAL if at_end else 0.0) == 0, stream.uid
        self._closed_at[uid] = time.monotonic()
        key, moved = (uid, stream.is_last), stream.output.cursor.place != stream.began_at
        self._tries[key] = 0 if moved or (whole and not stream.follows) else self._tries[key] + 1
        if stream.is_last and (whole or self._tries[key] >= LAST_TRIES):
            stream.output.finish()
            stream.output.cursor.complete = True
        return stream.follows and whole

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
