"""A worker's line to its agent: progress goes out, and requests to stop come in."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from tflaunch import text
from tflaunch.wire.protocol import BEAT_INTERVAL, END_OF_OUTPUT, Message, encode
from tflaunch.wire.reports import Phase
from tflaunch.worker.core.values import numbers, plain

LINGER = 2.0
MAX_DETAIL = 20_000
LOOP_PATIENCE = 2.0, 3  # seconds and steps

_exit = os._exit  # as it is before `ending` makes it give the worker's word


class Reporter:
    def __init__(self, fd: int, rank: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._pid, self._rank = os.getpid(), rank
        self._lock = threading.RLock()  # a script's signal handler may end the worker in the midst of a message
        self._released = threading.Event()
        self._said: set[str] = set()
        self._waiting: tuple[str | None, float] | None = None
        self._stepped_at: float | None = None
        self._step_time: float | None = None
        self._wait_time: float | None = None
        self._entered_at = 0.0
        self._pace = 0, 0.0, 0.0  # rows, seconds, and those of them spent in exchanges
        self._ticks = 0
        self._ending = False
        self._signals, self._wakeup = os.pipe()
        self._got_sigterm = False
        self.secrets: list[str] = []
        self.phase: Phase = "script"
        self.step = 0
        self.plan: Message = {}  # total_steps, epoch and epochs
        self.logs: Any = None
        self.stop_wanted = False
        self.signalled = False
        self.has_unsaved_steps = False  # then a stop waits for the end of a step, which all workers agree on
        self.has_tracked_loop = False  # then it waits for one briefly, since the loop may have ended

    def start(self) -> None:
        for fd in (self._signals, self._wakeup):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)  # it tells of a signal, whoever handles it
        signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(after_in_child=self._in_child)
        threading.Thread(target=self._serve, name="tflaunch-reporter", daemon=True).start()

    def _in_child(self) -> None:
        with suppress(ValueError):
            if (theirs := signal.set_wakeup_fd(-1)) != self._wakeup:
                signal.set_wakeup_fd(theirs)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    @property
    def is_worker(self) -> bool:
        """False in a process that the script forked."""
        return os.getpid() == self._pid

    def send(self, type: str, **fields: Any) -> None:
        if self.is_worker:
            with self._lock, suppress(OSError):
                self._socket.sendall(encode({"type": type, **plain(fields)}))

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Around an exec. If that fails, the next report of progress takes the news back."""
        with self._lock:
            self.send("exec")
            yield

    def notice(self, message: str, level: str = "warning") -> None:
        """Said once per run, however many workers and attempts say it."""
        if message not in self._said:
            self._said.add(message)
            self.send("notice", message=message, level=level)

    # Progress

    def enter(self, phase: Phase) -> None:
        self.phase, self._entered_at = phase, time.monotonic()
        self._ticks += 1

    @contextmanager
    def doing(self, phase: Phase) -> Iterator[None]:
        outer = self.phase
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(outer)

    @contextmanager
    def waiting(self, on: str | None) -> Iterator[None]:
        outer, self._waiting = self._waiting, (on, time.monotonic())
        try:
            yield
        finally:
            self._waiting = outer

    def tick(self) -> None:
        self._ticks += 1

    def stepped(self, logs: Any = None, rows: int = 0, waited: float | None = None) -> None:
        """A step that gives its `rows` counts towards the samples per second."""
        now = time.monotonic()
        if self._stepped_at is not None:
            self._step_time = _smoothed(self._step_time, now - self._stepped_at)
        if rows:
            took = now - max(self._entered_at, self._stepped_at or 0.0)
            self._pace = self._pace[0] + rows, self._pace[1] + took, self._pace[2] + min(took, waited or 0.0)
        if waited is not None:
            self._wait_time = _smoothed(self._wait_time, waited)
        self._stepped_at, self.logs = now, logs or self.logs
        self.step += 1
        self._ticks += 1

    def report_progress(self) -> None:
        on, since = self._waiting or (None, time.monotonic())
        samples, training_time, in_exchanges = self._pace
        self.send(
            "progress",
            begun=True,
            step=self.step,
            ticks=self._ticks,
            phase=self.phase,
            waiting=on,
            waited=time.monotonic() - since,
            step_time=self._step_time and round(self._step_time, 6),
            wait_time=self._wait_time and round(self._wait_time, 6),
            wait_share=round(in_exchanges / training_time, 3) if in_exchanges else None,
            samples=samples,
            training_time=round(training_time, 6),
            metrics=numbers(self.logs),
            **self.plan,
        )

    def _serve(self) -> None:
        with self._socket.makefile("rb", buffering=0) as orders:
            while True:
                self.report_progress()
                if select.select([self._socket], [], [], BEAT_INTERVAL)[0]:
                    self._obey(orders)
                self._read_signals()
                if self.stop_wanted and not self._ending and not self._expects_a_step():
                    self.leave_stopped(self._rank if self.signalled else None)

    def _expects_a_step(self) -> bool:
        """Nothing tells the end of a tracked loop from a pause in it.

        Its last step is not saved then. A resume after that step would miss a `break`, and all that the loop assigns.
        """
        patience = max(LOOP_PATIENCE[0], LOOP_PATIENCE[1] * (self._step_time or 0.0))
        is_looping = self.has_tracked_loop and time.monotonic() - (self._stepped_at or 0.0) < patience
        return self.has_unsaved_steps or is_looping

    def _read_signals(self) -> None:
        with self._lock, suppress(OSError):
            if signal.SIGTERM in os.read(self._signals, 2**16):
                self._got_sigterm = True

    def _obey(self, orders: Any) -> None:
        line = b""
        with suppress(OSError):
            line = orders.readline()
        if not line:  # the agent has gone
            os.killpg(0, signal.SIGKILL) if os.getpgrp() == self._pid else _exit(1)
        elif json.loads(line)["type"] == "stop":
            self.stop_wanted = True
        else:
            self._released.set()

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if self._expects_a_step():
            self.stop_wanted = self.signalled = True
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    # The end

    def finish(self) -> None:
        """Give the word that the script has reached its end, unless a SIGTERM may have cut it short."""
        if self._ending or not self.is_worker:
            return
        self._read_signals()
        if self._got_sigterm and not self.signalled:
            self._last_word("interrupted")
            return
        self._last_word("done")
        # TensorFlow has no barrier at shutdown, and the first to leave could break the others' last collective.
        self._released.wait(LINGER)

    def leave_stopped(self, signalled: int | None) -> NoReturn:
        self._last_word("stopped", signalled=signalled)
        self._leave(0)

    def fail(self, kind: str, message: str, detail: str = "", **facts: Any) -> NoReturn:
        """Report an error and leave. It is not an exception, so that no script can catch it and go on."""
        _flush()
        message, detail = (text.mask(said, self.secrets) for said in (message, detail))
        with suppress(OSError):
            os.write(2, f"\n{END_OF_OUTPUT}\n{detail or message}\n".encode(errors="replace"))
        if len(detail) > MAX_DETAIL:
            detail = f"{detail[: MAX_DETAIL // 2]}\n[...]\n{detail[-MAX_DETAIL // 2 :]}"
        self._last_word(
            "error", **{"kind": kind, "message": message, "detail": detail, "victim": False, "retry": False, **facts}
        )
        self._leave(1)

    def _last_word(self, type: str, **fields: Any) -> None:
        self._ending = True
        _flush()
        self.report_progress()
        self.send(type, **fields)

    def _leave(self, code: int) -> NoReturn:
        if self.is_worker:
            self._released.wait(LINGER)  # the agent kills all at once, so that peers have nothing to report
        _exit(code)


def _smoothed(mean: float | None, value: float) -> float:
    return value if mean is None else 0.9 * mean + 0.1 * value


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
