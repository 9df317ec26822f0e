"""When to checkpoint, and writing one in the background. Only the chief writes: all workers hold the same state."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tflaunch.store import checkpoints
from tflaunch.store.checkpoints import Position
from tflaunch.wire import reports
from tflaunch.worker.checkpoint import blueprints, finite
from tflaunch.worker.checkpoint.artifacts import Captured, artifacts
from tflaunch.worker.checkpoint.companion import Resumption, seat
from tflaunch.worker.checkpoint.content import Content, DataPosition
from tflaunch.worker.core import collectives
from tflaunch.worker.core.packing import Packer, to_bytes
from tflaunch.worker.core.reporter import Vote
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.core.values import numbers, words

Capture = Callable[[Packer], Content]

# A step has to copy each variable that a checkpoint still holds. Rather than have a second copy of a large state in
# memory, training waits until the kernel has the bytes, unless the disk makes that slow.
LARGE = 2**27  # bytes
SLOW = 2**27  # bytes a second


@dataclass
class _Snapshot:
    position: Position
    content: Content
    arrays: list[Any]
    files: list[Captured]
    marks: dict[str, Any]
    cost: float  # the seconds that it took to make
    is_released: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        size = sum(map(_size, self.arrays))
        self.patience = size / SLOW if size > LARGE else 0.0  # the seconds for which training waits for `release`

    def release(self) -> None:
        self.arrays.clear()
        self.is_released.set()


class Saver:
    def __init__(self) -> None:
        self.folder = Path(run.settings.checkpoint_dir)
        self._writer: threading.Thread | None = None
        self._saved_at: float | None = None
        self._saved_step = self._fit = 0
        self._cost, self._made_at = 0.0, time.monotonic()
        self._starts: dict[int, finite.Census] = {}
        if run.is_chief:
            checkpoints.sweep(self.folder)

    def begin(self, fit: int, census: Callable[[Packer], finite.Census]) -> None:
        """Note what is NaN or infinite before any training, since the script means it to be."""
        self._fit = fit
        if run.is_chief:
            self._starts[fit] = census(Packer())

    def resumed(self, step: int, *, finished: bool) -> None:
        """Go on from a checkpoint's step, and say so."""
        self._saved_step, self._saved_at = step, time.monotonic()
        run.progress.resume_at(step)
        if run.is_chief:
            run.reporter.send(reports.Resumed(type="resumed", step=step, finished=finished))
            seat().resume(self._resumption(step))

    def _resumption(self, step: int) -> Resumption:
        for position in reversed(checkpoints.scan(self.folder)):
            if (position.fit, position.step) == (self._fit, step):
                with suppress(checkpoints.Damaged):
                    manifest = checkpoints.read_manifest(self.folder / position.name)
                    data = DataPosition(*manifest.get("position", (0, 0, 0, None)))
                    return Resumption(step, data.epoch if data.batches else None, manifest.get("trackers", {}))
        return Resumption(step, None, {})

    def pause(self, fit: int, capture: Capture, logs: Any, votes: list[int], *, epoch_end: bool, at_once: bool) -> None:
        """Save if that is due or wanted `at_once`, and leave if any worker has voted to stop. All workers must call."""
        if at_once or any(votes) or self._is_due(epoch_end=epoch_end):
            self.save(fit, capture, logs, wait=at_once)
        if any(votes):
            self.leave(votes)

    def leave(self, votes: list[int]) -> NoReturn:
        self.wait()
        if companion := seat().companion:
            companion.stop()
        collectives.meet("a stop")
        run.reporter.leave_stopped(votes.index(Vote.SIGNALLED) if Vote.SIGNALLED in votes else None)

    def _is_due(self, *, epoch_end: bool) -> bool:
        if not run.is_chief:
            return False
        step, (unit, count) = run.progress.step, run.settings.training.checkpoint_every or (None, 0)
        if unit == "epoch":
            return epoch_end
        if unit == "steps":
            return step // count > self._saved_step // count
        if step == self._saved_step or (self._writer and self._writer.is_alive()):
            return False
        failures, seconds = run.settings.history
        interval = count or checkpoints.interval(self._cost, failures, seconds + time.monotonic() - self._made_at)
        return self._saved_at is None or time.monotonic() - self._saved_at >= interval

    def save(self, fit: int, capture: Capture, logs: Any, *, end: bool = False, wait: bool = False) -> None:
        """`capture(packer)` gives the checkpoint's content. It runs now, and the rest in the background."""
        if run.is_searcher:  # its next attempt may be given any trial, and must not find another's weights
            return
        if numbers(logs).get("loss", 0) is None:
            advice = "A lower learning rate, gradient clipping or a look at the data may help"
            run.notice(f"the loss is NaN or infinite, so no checkpoint replaces the last good one. {advice}")
            return
        if not run.is_chief:
            return
        self.wait()
        blueprints.take_one_off_cost()
        began, packer = time.monotonic(), Packer()
        position = Position(run.progress.step, fit, end, run.attempt)
        content, files = capture(packer), artifacts().capture()
        self._saved_step, self._saved_at = position.step, time.monotonic()
        cost = self._saved_at - began - blueprints.take_one_off_cost()
        snapshot = _Snapshot(position, content, packer.arrays, files, seat().mark(), cost)
        self._writer = threading.Thread(target=self._write, args=[snapshot], name="tflaunch-checkpoint", daemon=False)
        self._writer.start()
        if wait:
            self.wait()
        elif snapshot.patience:
            with run.progress.doing("prepare"):
                snapshot.is_released.wait(snapshot.patience)

    def wait(self) -> None:
        if self._writer and self._writer.is_alive():
            with run.progress.doing("prepare"):
                self._writer.join()

    def _last_good(self, fit: int) -> finite.Census:
        for position in reversed(checkpoints.scan(self.folder)):
            if position.fit == fit:
                with suppress(checkpoints.Damaged):
                    counts = checkpoints.read_manifest(self.folder / position.name).get("census", {})
                    return {key: finite.Count(*count) for key, count in counts.items()}
        return {}

    def _write(self, snapshot: _Snapshot) -> None:
        position, content, files, marks = snapshot.position, snapshot.content, snapshot.files, snapshot.marks
        began, began_at = time.thread_time(), time.monotonic()
        try:
            census = content.census(snapshot.arrays)
            if name := finite.first_spoilt(census, self._starts.get(position.fit, {}), self._last_good(position.fit)):
                run.notice(f"{name} has become NaN or infinite, so no checkpoint replaces the last good one")
                return
            layout: list[Any] = []
            with checkpoints.Draft(self.folder) as draft:
                finish = draft.spool(_bytes_of(snapshot.arrays, layout))
                snapshot.release()
                waited = min(snapshot.patience, time.monotonic() - began_at)
                cost, began = snapshot.cost + max(waited, time.thread_time() - began), time.thread_time()
                if companion := seat().companion:
                    companion.send()
                stored = {"layout": layout, "arrays": finish(), "files": artifacts().store(files, draft)}
                stored |= {"trackers": marks} if marks else {}
                draft.commit(position, {**vars(content), **stored, "census": census})
            checkpoints.prune(self.folder, run.settings.training.checkpoint_keep)
            self._cost = cost + time.thread_time() - began
            cost = round(self._cost, 4)
            run.reporter.send(reports.Checkpoint(type="checkpoint", step=position.step, name=position.name, cost=cost))
        except Exception as error:
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {words(error)}"
            run.notice(f"cannot write a checkpoint in {self.folder}: {reason}. The last good one stands")
        finally:
            snapshot.release()
            for file in files:
                file.release()


def _size(array: Any) -> int:
    return int(
        array.nbytes if isinstance(array, np.ndarray | np.generic) else array.shape.num_elements() * array.dtype.size
    )


def _bytes_of(arrays: list[Any], layout: list[Any]) -> Iterator[Any]:
    """Those of one array at a time, since a GPU's are copied to the host. Each adds its entry to `layout`."""
    for array in arrays:
        entries, parts = to_bytes([array])
        layout += entries
        yield from parts


saver = per_run(Saver)
