"""The chief's side of a search. It trains nothing: it answers its searchers until the last trial has ended."""

import shutil
import socket
import tempfile
import threading
import time
from contextlib import closing, suppress
from multiprocessing import AuthenticationError
from pathlib import Path
from typing import Protocol, cast

from tflaunch import fence
from tflaunch.store.files import write_atomically
from tflaunch.wire import reports
from tflaunch.worker.core.reporter import Reporter
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import Verbatim
from tflaunch.worker.search import role, trial_files
from tflaunch.worker.search.line import Line, Message
from tflaunch.worker.search.searcher import describe

POLL_INTERVAL = 0.05


class Trials(Protocol):
    """A tuner's trials. Each method is called with the chief's lock held, and none waits."""

    def answer(self, searcher: int, request: Message) -> Message: ...

    def release(self, searcher: int) -> None:
        """The searcher has gone. Its trial must go to the next that asks."""

    def is_over(self) -> bool: ...

    def folder(self, trial: str) -> str:
        """Where the tuner keeps a trial's files."""


class Chief:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.present: dict[int, socket.socket] = {}
        self.error: Message | None = None  # after which no trial begins
        self._joined: set[int] = set()

    def bind_address(self) -> str:
        search = role.search()
        return search.address if not search.peers else "::" if ":" in search.address else "0.0.0.0"

    def fence(self, port: int) -> None:
        if fence.SUPPORTED:
            fence.close(port, role.search().peers)

    def serve(self, trials: Trials, library: str) -> None:
        """Returns once the search is over, and every searcher that took part has left."""
        self._trials, address, port = trials, self.bind_address(), role.ports()[0]
        role.free_port(port)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=1024)
        self.fence(port)
        threading.Thread(target=self._accept, args=[listener], name="tflaunch-search", daemon=True).start()
        Reporter.before_last_word.append(lambda _: self._release_all())
        self._report("open", library)
        while not self._is_through():
            time.sleep(POLL_INTERVAL)
        if self.error:
            run.reporter.fail("exception", self.error["cause"], self.error["detail"])
        self._report("over", library)

    def _report(self, stage: reports.SearchStage, library: str) -> None:
        write_atomically(role.mark(), stage.encode())
        ports, folder, joined = role.ports(), str(run.paths.root), sorted(self._joined)
        word = reports.Searching(type="search", stage=stage, library=library, ports=ports, folder=folder, joined=joined)
        run.reporter.send(cast(reports.Searching, Verbatim(word)))

    def _is_through(self) -> bool:
        with self.lock:
            if not self.present and (self.error or self._trials.is_over()):
                role.end()
            return role.state().is_over

    def _release_all(self) -> None:
        with self.lock:
            for searcher in list(self.present):
                self._dismiss(searcher)

    def _dismiss(self, searcher: int) -> None:
        with suppress(OSError):
            self.present.pop(searcher).shutdown(socket.SHUT_RDWR)
        try:
            self._trials.release(searcher)
        except Exception as error:
            self.error = self.error or describe(error)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=self._attend, args=[listener.accept()[0]], daemon=True).start()

    def _attend(self, connected: socket.socket) -> None:
        gone = OSError, EOFError, AuthenticationError, AssertionError
        with connected, suppress(*gone), closing(Line(connected, is_chiefs=True)) as line:
            searcher = int(line.receive()["searcher"])
            with self.lock:
                if searcher in self.present:  # the one that it replaces is cut off, and has not been missed yet
                    self._dismiss(searcher)
                if is_wanted := not role.state().is_over:
                    self.present[searcher] = connected
                    self._joined.add(searcher)
            inbox = Path(tempfile.mkdtemp(dir=run.scratch))
            try:
                line.send({"is_wanted": is_wanted})
                while is_wanted:
                    line.send(self._answer(searcher, connected, line.receive(), inbox))
            finally:
                with self.lock:
                    if self.present.get(searcher) is connected:
                        self._dismiss(searcher)
                shutil.rmtree(inbox, ignore_errors=True)

    def _answer(self, searcher: int, connected: socket.socket, request: Message, inbox: Path) -> Message:
        if self.present.get(searcher) is not connected:
            raise EOFError
        try:
            if request["type"] in trial_files.REQUESTS:
                return trial_files.answer(request, self._trials.folder, inbox)
            with self.lock:
                if request["type"] != "error":
                    return self._trials.answer(searcher, request)
                self.error = self.error or request
        except Exception as error:
            self.error = self.error or describe(error)
            return {"dismissed": True}
        return {}
