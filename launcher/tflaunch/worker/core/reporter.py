"""A worker's line to its agent: progress goes out, and requests to stop come in."""

import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import IntEnum
from typing import Any, ClassVar, NoReturn

from tflaunch import text
from tflaunch.wire import reports
from tflaunch.wire.channel import encode
from tflaunch.wire.messages import BEAT_INTERVAL, END_OF_OUTPUT
from tflaunch.worker.core.progress import Progress
from tflaunch.worker.core.values import Verbatim, numbers, plain

LINGER = 2.0
MAX_DETAIL = 20_000

_exit = os._exit  # as it is before `ending` makes it give the worker's word


class Vote(IntEnum):
    """What a worker brings to an agreement on stopping."""

    GO_ON = 0
    REQUESTED = 1
    SIGNALLED = 2


class Reporter:
    # Each is given the last word before it goes out, since that may have all workers killed. It must return in good
    # time, and may be called in any thread.
    before_last_word: ClassVar[list[Callable[[reports.Report], None]]] = []

    def __init__(self, fd: int, rank: int, progress: Progress, secrets: Sequence[str] = ()) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._pid, self._rank, self._progress, self._secrets = os.getpid(), rank, progress, secrets
        self._lock = threading.RLock()  # a script's signal handler may end the worker in the midst of a message
        self._leaving = threading.RLock()  # held by the thread that ends the worker, while the script may go on
        self._released = threading.Event()
        self.on_finish: list[Callable[[], None]] = []
        self._said: set[str] = set()
        self._shared: dict[tuple[str, str], tuple[int, str]] = {}
        self._signals, self._wakeup = os.pipe()
        self._ending = self._got_sigterm = False
        self._stop_requested = self._signalled = self._is_paused = False
        if rank == 0:
            progress.on_first_step = lambda parts: self.send(reports.FirstStep(type="first_step", parts=parts))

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

    @property
    def is_ending(self) -> bool:
        """Whether the worker has given its last word."""
        return self._ending

    def send(self, report: reports.Report) -> None:
        if self.is_worker:
            with self._lock, suppress(OSError):
                self._socket.sendall(encode(plain(report)))

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Around an exec. If that fails, the next report of progress takes the news back."""
        with self._lock:
            self.send(reports.Leaving(type="exec"))
            yield

    def notice(self, message: str, level: str = "warning") -> None:
        """Said once per run, however many workers and attempts say it."""
        if message not in self._said:
            self._said.add(message)
            self.send(reports.Notice(type="notice", message=message, level=level))

    def send_epoch(self, fit: int, epoch: int, logs: Any) -> None:
        self.send(reports.Epoch(type="epoch", fit=fit, epoch=epoch, step=self._progress.step, metrics=numbers(logs)))

    def send_sharing(self, site: str, what: reports.Work, way: reports.Way, cause: str) -> None:
        """Say how a step is shared out, unless that is the last thing said of it."""
        if self._shared.get((site, what)) != (way, cause):
            self._shared[site, what] = way, cause
            self.send(reports.Sharing(type="sharing", site=site, what=what, way=way, cause=cause))

    # Requests to stop

    @property
    def vote(self) -> Vote:
        return Vote.SIGNALLED if self._signalled else Vote(self._stop_requested)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the user holds the script up. That is no hang, and a stop does not wait for the next step."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _serve(self) -> None:
        with self._socket.makefile("rb", buffering=0) as orders:
            while True:
                if self._is_paused:
                    self._progress.tick()
                self.send(self._progress.report())
                if select.select([self._socket], [], [], BEAT_INTERVAL)[0]:
                    self._obey(orders)
                self._read_signals()
                if self.vote and not self._ending and (self._is_paused or not self._progress.expects_a_step()):
                    if self._is_paused and self._progress.has_unsaved_steps:
                        self.notice("no checkpoint can be taken in the debugger, so the last one stands", "info")
                    self.leave_stopped(self._rank if self._signalled else None)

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
            self._stop_requested = True
        else:
            self._released.set()

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if self._progress.expects_a_step():
            self._signalled = True
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    # The end

    def finish(self) -> None:
        """Give the word that the script has reached its end, unless a SIGTERM may have cut it short."""
        if not self.is_worker:
            return
        with self._leaving:
            if self._ending:
                return
        for call in self.on_finish:
            call()
        self._read_signals()
        if self._got_sigterm and not self._signalled:
            self._last_word(reports.Leaving(type="interrupted"))
            return
        self._last_word(reports.Done(type="done"))
        # TensorFlow has no barrier at shutdown, and the first to leave could break the others' last collective.
        self._released.wait(LINGER)

    def leave_stopped(self, signalled: int | None) -> NoReturn:
        with self._turn_to_leave():
            self._last_word(reports.Stopped(type="stopped", signalled=signalled))
            self._leave(0)

    def begin_again(self, key: str, plan: dict[str, Any], void_fit: int | None, message: str) -> NoReturn:
        """Have all workers start anew, with `plan` under `key` in their settings. Any of them may ask, alone or not.

        The call numbered `void_fit` then trains from its start. Asking for a plan that this attempt has fails the run.
        """
        self._last_word(reports.Again(type="again", key=key, plan=Verbatim(plan), void_fit=void_fit, message=message))
        self._leave(1)

    def fail(
        self,
        kind: reports.ErrorKind,
        message: str,
        detail: str = "",
        *,
        victim: bool = False,
        retry: bool = False,
        blame: int | None = None,
    ) -> NoReturn:
        """Report an error and leave. It is not an exception, so that no script can catch it and go on."""
        flush_output()
        message, detail = (text.mask(said, self._secrets) for said in (message, detail))
        with suppress(OSError):
            os.write(2, f"\n{END_OF_OUTPUT}\n{detail or message}\n".encode(errors="replace"))
        if len(detail) > MAX_DETAIL:
            detail = f"{detail[: MAX_DETAIL // 2]}\n[...]\n{detail[-MAX_DETAIL // 2 :]}"
        error = reports.Error(type="error", kind=kind, message=message, detail=detail, victim=victim, retry=retry)
        with self._turn_to_leave():
            self._last_word(error if blame is None else {**error, "blame": blame})
            self._leave(1)

    def _turn_to_leave(self) -> AbstractContextManager[object]:
        return self._leaving if self.is_worker else nullcontext()  # a fork may have copied it while it was held

    def _last_word(self, report: reports.Report) -> None:
        self._ending = True
        for call in self.before_last_word if self.is_worker else ():
            with suppress(Exception):  # the word must go out
                call(report)
        flush_output()
        self.send(self._progress.report())
        self.send(report)

    def _leave(self, code: int) -> NoReturn:
        if self.is_worker:
            self._released.wait(LINGER)  # the agent kills all at once, so that peers have nothing to report
        _exit(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
