"""The agent's record of one worker process."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch import processes
from tflaunch.agent import gpus, usage
from tflaunch.store.files import read_end
from tflaunch.wire.channel import Channel
from tflaunch.wire.messages import OfWorker, WorkerOrder
from tflaunch.wire.reports import BeatRow

SAMPLE_INTERVAL = 0.5
FROZEN_TIME = 2.0
STALE_TIME = 5.0
BUSY_CPU = 8.0  # percent. Reporting progress and idle thread pools stay below it.
BUSY_IO = 4096  # bytes a sample
TAIL_BYTES = 6000
_OURS = f'File "{Path(__file__).parents[1]}{os.sep}'


@dataclass
class WorkerProcess:
    attempt: int
    rank: int
    port: int
    log: Path
    stack: Path
    gpu: str | None = None
    channel: Channel[WorkerOrder] | None = None
    pid: int | None = None
    exited: bool = False
    is_mute: bool = False  # with none of our code in it, so that only its exit code can speak for it
    was_asked: bool = False  # to stop, by us or by a signal that we know of
    progress: BeatRow = field(default_factory=BeatRow)
    reported_at: float = 0.0
    peak: int = 0
    frozen_reported: bool = False
    stack_deadline: float | None = None
    stack_size: int = 0
    _last: usage.Sample | None = None
    _sampled_at: float = 0.0
    _stopped_since: float | None = None
    _figures: BeatRow = field(default_factory=BeatRow)
    _active: bool = True

    @property
    def identity(self) -> OfWorker:
        return {"attempt": self.attempt, "rank": self.rank}

    def signal(self, number: int) -> None:
        if self.pid and not self.exited:
            processes.send(self.pid, number)

    def kill(self) -> None:
        """A worker leads its own process group. The fork server ends the children that have left the group."""
        if self.pid and not self.exited:
            processes.send(-self.pid)
            processes.send(self.pid)

    def sample(self, now: float) -> None:
        if not self.pid or now - self._sampled_at < SAMPLE_INTERVAL or not (new := usage.sample(self.pid)):
            return
        self.peak = max(self.peak, new.memory)
        self._figures["memory"] = new.memory
        self._stopped_since = (self._stopped_since or now) if new.stopped else None
        # Outside training a script may wait for a child of its own, such as wget.
        if self.progress.get("phase", "script") == "script":
            helpers = [found for pid in usage.descendants(self.pid) if (found := usage.sample(pid))]
            cpu, io = (sum(getattr(one, key) for one in (new, *helpers)) for key in ("cpu_seconds", "io_bytes"))
            new = usage.Sample(cpu, new.memory, io, new.stopped)
        if self._last:
            cpu = max(0.0, 100 * (new.cpu_seconds - self._last.cpu_seconds) / (now - self._sampled_at))
            self._figures["cpu"] = round(cpu, 1)
            self._active = cpu > BUSY_CPU or new.io_bytes - self._last.io_bytes > BUSY_IO
        self._last, self._sampled_at = new, now

    def is_frozen(self, now: float) -> bool:
        return self._stopped_since is not None and now - self._stopped_since >= FROZEN_TIME

    def row(self) -> BeatRow:
        row: BeatRow = {"begun": False, **self.progress, **self._figures, **self.identity, "active": self._active}
        if self.gpu:
            row.update(gpus.meter(self.gpu).figures)
        # What a frozen worker last said is stale. It is not waiting for its peers: they are waiting for it.
        if self._stopped_since is not None or time.monotonic() - self.reported_at > STALE_TIME:
            row["waiting"] = None
        return row

    def tail(self) -> str:
        return read_end(self.log, TAIL_BYTES).strip()

    def forget_stack(self) -> None:
        with suppress(OSError):
            os.truncate(self.stack, 0)

    def ask_for_stack(self) -> None:
        """A frozen worker must be woken to write it. If another thread wrote it, the main one would move on meanwhile."""
        if self.pid and not self.exited:
            processes.send_to_main_thread(self.pid, signal.SIGUSR2)
            processes.send(self.pid, signal.SIGCONT)

    def read_stack(self) -> str:
        """The main thread's frames, from faulthandler's dump, and those of any thread that runs the user's code."""
        try:
            threads = self.stack.read_text(errors="replace").strip().split("\n\n")
        except OSError:
            return ""
        shown = [threads[-1], *(thread for thread in threads[:-1] if "script_ops.py" in thread)]
        stacks = ([line for line in thread.splitlines()[:0:-1] if _OURS not in line] for thread in shown if thread)
        return "\n".join("Stack (most recent call last):\n" + "\n".join(stack) for stack in stacks)
