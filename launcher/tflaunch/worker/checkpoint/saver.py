"""When to checkpoint, and writing one in the background. Only the chief writes: all workers hold the same state."""

from __future__ import annotations

import functools
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflaunch.store import checkpoints
from tflaunch.store.checkpoints import Position
from tflaunch.worker.checkpoint import artifacts, finite, snapshot
from tflaunch.worker.core import collectives
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import numbers, words


class Saver:
    def __init__(self) -> None:
        self.folder = Path(run.settings.checkpoint_dir)
        self._writer: threading.Thread | None = None
        self._saved_at: float | None = None
        self._saved_step = 0
        self._cost, self._made_at = 0.0, time.monotonic()
        self._starts: dict[int, finite.Census] = {}
        if run.is_chief:
            checkpoints.sweep(self.folder)

    def begin(self, fit: int, capture: Any) -> None:
        """Note what is NaN or infinite before any training, since the script means it to be."""
        if run.is_chief:
            packer = snapshot.Packer()
            self._starts[fit] = finite.census(capture(packer), packer.arrays)

    def resumed(self, step: int) -> None:
        self._saved_step, self._saved_at = step, time.monotonic()

    def is_due(self, *, epoch_end: bool) -> bool:
        if not run.is_chief:
            return False
        step, (unit, count) = run.reporter.step, run.settings.training.checkpoint_every or (None, 0)
        if unit == "epoch":
            return epoch_end
        if unit == "steps":
            return step // count > self._saved_step // count
        if step == self._saved_step or (self._writer and self._writer.is_alive()):
            return False
        failures, seconds = run.settings.history
        interval = count or checkpoints.interval(self._cost, failures, seconds + time.monotonic() - self._made_at)
        return self._saved_at is None or time.monotonic() - self._saved_at >= interval

    def save(self, fit: int, capture: Any, *, end: bool = False, wait: bool = False) -> None:
        """`capture(packer)` gives the checkpoint's content. It runs now, and the rest in the background."""
        if not run.is_chief:
            return
        self.wait()
        began, packer = time.monotonic(), snapshot.Packer()
        position = Position(run.reporter.step, fit, end, run.attempt)
        content, files = capture(packer), artifacts.capture()
        self._saved_step, self._saved_at = position.step, time.monotonic()
        arguments = (position, content, packer.arrays, files, self._saved_at - began)
        self._writer = threading.Thread(target=self._write, args=arguments, name="tflaunch-checkpoint", daemon=False)
        self._writer.start()
        if wait:
            self.wait()

    def wait(self) -> None:
        if self._writer and self._writer.is_alive():
            with run.reporter.doing("prepare"):
                self._writer.join()

    def _last_good(self, fit: int) -> finite.Census:
        for position in reversed(checkpoints.scan(self.folder)):
            if position.fit == fit:
                with suppress(checkpoints.Damaged):
                    counts = checkpoints.read_manifest(self.folder / position.name).get("census", {})
                    return {key: finite.Count(*count) for key, count in counts.items()}
        return {}

    def _write(self, position: Position, content: Any, arrays: list[Any], files: Any, cost: float) -> None:
        began = time.thread_time()
        try:
            census = finite.census(content, arrays)
            if name := finite.first_spoilt(census, self._starts.get(position.fit, {}), self._last_good(position.fit)):
                run.notice(f"{name} has become NaN or infinite, so no checkpoint replaces the last good one")
                return
            for send in run.senders:
                send()
            layout, parts = snapshot.to_bytes(arrays)
            with checkpoints.Draft(self.folder) as draft:
                content.update(layout=layout, arrays=draft.add(parts), files=artifacts.store(files, draft))
                draft.commit(position, {**content, "census": census})
            checkpoints.prune(self.folder, run.settings.training.checkpoint_keep)
            self._cost = cost + time.thread_time() - began
            run.reporter.send("checkpoint", step=position.step, name=position.name, cost=round(self._cost, 4))
        except Exception as error:
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {words(error)}"
            run.notice(f"cannot write a checkpoint in {self.folder}: {reason}. The last good one stands")
        finally:
            artifacts.release(files)


@functools.cache
def saver() -> Saver:
    return Saver()


def is_sound(logs: Any) -> bool:
    if numbers(logs).get("loss", 0) is None:
        run.notice(
            "the loss is NaN or infinite, so no checkpoint replaces the last good one. "
            "A lower learning rate, gradient clipping or a look at the data may help"
        )
        return False
    return True


def stop_vote() -> int:
    """What this worker brings to an agreement on stopping: 0 to go on, 1 for a request, 2 for SIGTERM."""
    return run.reporter.stop_wanted + run.reporter.signalled


def leave(votes: list[int]) -> None:
    """All workers have agreed to stop, and the chief has begun the checkpoint."""
    saver().wait()
    collectives.meet("a stop")
    run.reporter.leave_stopped(votes.index(2) if 2 in votes else None)
