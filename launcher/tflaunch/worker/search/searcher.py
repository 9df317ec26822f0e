"""A searcher's side of a search. It ends with the search, so that only the chief runs the code after it."""

import os
import random
import socket
import traceback
from collections.abc import Callable
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

from tflaunch.worker.core import seeding
from tflaunch.worker.core.frames import PACKAGE
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import words
from tflaunch.worker.files import opening
from tflaunch.worker.search import role
from tflaunch.worker.search.line import Line, Message
from tflaunch.worker.search.trial_files import Sender

CONNECT_TIME = 20.0
IDLE_PAUSE = 0.1
MAX_CAUSE = 400


def describe(error: Exception) -> Message:
    """What ends the search, as it would have ended the script under `python`."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(PACKAGE)]
    cause = f"{type(error).__name__}: {words(error).strip()}".splitlines()[0].rstrip(": ")[:MAX_CAUSE]
    return {"type": "error", "cause": cause, "detail": "".join(report.format()).rstrip()}


class Searcher:
    def __init__(self) -> None:
        self._line: Line | None = None
        # The same on every searcher. It follows from the script's own seed, or else from the run's.
        self._seed = random.getrandbits(64)
        self.files = Sender(self.ask)

    def ask(self, request: Message) -> Message:
        """A lost chief raises no exception, since a tuner would record that as the trial's failure."""
        search = role.search()
        try:
            if not self._line:
                with socket.create_connection((search.address, search.ports[0]), CONNECT_TIME) as connected:
                    self._line = Line(connected, is_chiefs=False)
            self._line.send(request)
            reply = self._line.receive()
        except (OSError, EOFError, AuthenticationError) as error:
            reason = getattr(error, "strerror", None) or "the connection has ended"
            run.reporter.fail("exception", f"it cannot reach the chief at {search.address}: {reason}", retry=True)
        if reply.get("dismissed"):
            self.leave()
        return reply

    def begin_trial(self, name: object) -> None:
        """A trial draws the same numbers on whichever searcher it runs, and others than every other trial."""
        seeding.reseed(f"{self._seed} {name}")

    def work(self, search: Callable[[], Any]) -> NoReturn:
        if self.ask({"searcher": role.search().searcher})["is_wanted"]:
            try:
                search()
                self.files.send()
            except Exception as error:
                traceback.print_exc()
                self.ask(describe(error))
        self.leave()

    def leave(self) -> NoReturn:
        """Not by SystemExit, which the script's own `except` and `finally` would see."""
        opening.flush_texts()
        if self._line:
            self._line.close()
        os._exit(0)
