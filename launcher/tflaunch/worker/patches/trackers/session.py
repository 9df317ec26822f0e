"""All trackers of this attempt: their part in a checkpoint, and closing their runs when the script cannot."""

import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from tflaunch.wire import reports
from tflaunch.worker.checkpoint.companion import Resumption, seat
from tflaunch.worker.core.reporter import Reporter
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import names, siblings
from tflaunch.worker.patches.trackers.adapter import Adapter, Outcome
from tflaunch.worker.patches.trackers.repeats import Repeats

SEND_TIME = 5.0  # a server that is down must not hold a checkpoint up
END_TIME = 10.0
REMOTE_GRACE = 2.0  # for a chief on another host to meet the same error, or get the same request to stop
WATCH_INTERVAL = 0.2
LAUNCH = "launch-"  # in the journal: when the trackers were first used after an `up` or a `restart`


class Session:
    def __init__(self) -> None:
        self.names = names.Names()
        self.has_past = any(name.startswith(LAUNCH) for name in run.settings.trackers)
        self.has_ended_for_peer = False
        self._launch, self._has_noted_launch = f"{LAUNCH}{run.settings.launch}", False
        since = names.recall(self._launch)
        # After a failed check, the same code gives other values, and the new ones are right.
        self.repeats = Repeats(float(since) if since and not run.settings.void_fits else math.inf)
        self._adapters: list[Adapter] = []
        self._senders: dict[str, threading.Thread] = {}
        self._resumption: Resumption | None = None
        self._ending = threading.Lock()
        seat().take(self)

    def enlist(self, adapter: Adapter) -> None:
        if not self._adapters and run.world > 1:
            siblings.post("open")
            threading.Thread(target=self._watch_peers, name="tflaunch-trackers", daemon=True).start()
        self._adapters.append(adapter)
        if self._resumption:
            adapter.resume(self._resumption.marks.get(adapter.name))

    def note_launch(self) -> None:
        """Call before the first value that a later attempt must know again."""
        if not self._has_noted_launch:
            self._has_noted_launch = True
            names.note(self._launch, names.recall(self._launch) or f"{time.time() - 0.01:.3f}")

    def is_from_this_launch(self, moment: float) -> bool:
        return moment >= float(names.recall(self._launch) or math.inf)

    def is_beginning_epoch_again(self) -> bool:
        """Whether the caller is an `on_epoch_begin` that had run before the checkpoint."""
        resumed = self._resumption
        if not resumed or resumed.begun_epoch is None or resumed.step != run.progress.step:
            return False
        frame = frame_of("on_epoch_begin", "keras.src.callbacks.callback_list")
        return frame is not None and frame.f_locals.get("epoch") == resumed.begun_epoch

    # For checkpoints

    def mark(self) -> dict[str, Any]:
        own = {adapter.name: adapter.mark() for adapter in self._adapters}
        earlier = self._resumption.marks if self._resumption else {}
        return {**earlier, **own, "ended": sorted(self.names.ended), "metrics": self.repeats.mark()}

    def resume(self, resumption: Resumption) -> None:
        self._resumption = resumption
        self.names.resume(resumption.marks.get("ended", []))
        self.repeats.resume(resumption.marks.get("metrics", {}))
        for adapter in self._adapters:
            adapter.resume(resumption.marks.get(adapter.name))

    def send(self) -> None:
        idle = [one for one in self._adapters if not (one.name in self._senders and self._senders[one.name].is_alive())]
        self._senders.update({adapter.name: _start(adapter.send) for adapter in idle})
        _join([self._senders[adapter.name] for adapter in idle], SEND_TIME)

    def stop(self) -> None:
        self.end("stopped")

    # The end

    def end(self, outcome: Outcome) -> None:
        if not self._ending.acquire(timeout=END_TIME):  # a signal handler may have cut into this very call
            return
        try:
            adapters, self._adapters = self._adapters, []
            _join([_start(partial(adapter.end, outcome)) for adapter in adapters], END_TIME)
            if adapters:
                siblings.post("closed")
        finally:
            self._ending.release()

    def _watch_peers(self) -> None:
        """The chief is killed as soon as another worker reports an error or a stop, so that one asks here first."""
        while not (outcome := siblings.read("leaving")):
            time.sleep(WATCH_INTERVAL)
        self.has_ended_for_peer = not self._ending.locked() and bool(self._adapters)
        self.end(outcome)


session = per_run(Session)
_stand_ins = per_run(set[str])
_has_waited = per_run(threading.Event)


def note_stand_in(package: str) -> None:
    _stand_ins().add(package)


def before_failure() -> None:
    _have_runs_closed("failed")


def _before_last_word(word: reports.Report) -> None:
    if word["type"] in ("error", "stopped"):
        _have_runs_closed("failed" if word["type"] == "error" else "stopped")


Reporter.before_last_word.append(_before_last_word)


def _have_runs_closed(outcome: Outcome) -> None:
    """The chief's. Another attempt opens them again."""
    if not run.reporter.is_worker or _has_waited().is_set():
        return
    if run.is_chief:
        session().end(outcome)
        return
    if siblings.read("open"):
        siblings.post("leaving", outcome)
        siblings.wait_until(lambda: siblings.read("closed"), END_TIME)
    elif _stand_ins() and not run.is_verifying and not siblings.is_beside_chief():
        time.sleep(REMOTE_GRACE)
    _has_waited().set()


def advice_on(error: BaseException) -> str:
    """A sentence to add to an error that a stand-in has raised."""
    if type(error).__module__.partition(".")[0] not in _stand_ins():
        return ""
    return ". Only the chief writes to the tracker's store. The other workers read it, if their host has it"


def frame_of(function: str, module: str) -> FrameType | None:
    """The nearest call of a function that leads here."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != (function, module):
        frame = frame.f_back
    return frame


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="tflaunch-tracker", daemon=True)
    with suppress(RuntimeError):  # Python is shutting down
        thread.start()
    return thread


def _join(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0.0, deadline - time.monotonic()))
