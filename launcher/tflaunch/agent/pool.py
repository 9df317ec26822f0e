"""A host's workers and their fork server, from one attempt to the next."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tflaunch import fence, processes, text
from tflaunch.agent import machine, network, stacks, usage
from tflaunch.agent.fork_client import ForkClient
from tflaunch.agent.outputs import LogStream
from tflaunch.agent.preparation import HostSetup
from tflaunch.agent.workers import FROZEN_TIME, WorkerProcess
from tflaunch.clock import Clock
from tflaunch.ports import Reservation
from tflaunch.wire import messages, reports
from tflaunch.wire.channel import Channel, Poller
from tflaunch.wire.messages import FromAgent

RAW_GRACE = 3.0
STACK_TIME = 1.0
STACK_AT_STOP = "--- tflaunch: where this worker was when the run was stopped ---"


class WorkerPool:
    def __init__(self, poller: Poller, clock: Clock, host: HostSetup, send: Callable[[FromAgent], None]) -> None:
        self.poller, self.clock, self.host, self.paths, self.send = poller, clock, host, host.paths, send
        self.server: ForkClient | None = None
        self.import_env: dict[str, str] | None = None
        self.server_is_stale = False
        self.server_stopped_since: float | None = None
        self.reservation: Reservation | None = None
        self.workers: dict[int, WorkerProcess] = {}
        self.logs: dict[int, LogStream] = {}
        self.unfenced: dict[int, list[str]] = {}
        self.showings: list[Iterator[None]] = []  # of stacks to the user. Each yields while it waits.
        self.showings_of: dict[int, Iterator[None]] = {}  # the latest for each rank
        self.holds_back_kills = False  # until the stacks are in the logs
        self.clearing: int | None = None
        self.raw_kill_at: float | None = None
        self.oom_kills = 0
        self.attempt = -1

    def alive(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers.values() if not worker.exited]

    @property
    def is_hurried(self) -> bool:
        return bool(self.unfenced or self.showings) or any(worker.stack_deadline for worker in self.workers.values())

    def attend(self, now: float) -> None:
        self._fence_raw_workers()
        self._send_stacks(now)
        for showing in list(self.showings):
            if next(showing, showing):
                self.showings.remove(showing)
        if self.holds_back_kills and not self.showings:
            self.holds_back_kills = False
            if self.clearing is not None:
                self._kill_for_clearing()

    # Orders

    def reserve(self, order: messages.ReserveOrder) -> None:
        self.reservation = Reservation(order["count"], order["range"])
        self.send({"type": "ports", "attempt": order["attempt"], "ports": self.reservation.ports})

    def launch(self, order: messages.LaunchOrder) -> None:
        assert self.reservation
        attempt, server = order["attempt"], self.server or self.start_server()
        self.paths.scratch(attempt).mkdir(exist_ok=True)
        self.attempt, self.oom_kills = attempt, machine.oom_kills()
        if sys.platform != "linux":  # only Linux lets a second socket bind the same address
            self.reservation.release()
        for request, port in zip(order["workers"], self.reservation.ports, strict=True):
            rank = request["rank"]
            log, stack = self.paths.worker_log(attempt, rank), self.paths.worker_stack(attempt, rank)
            worker = WorkerProcess(attempt, rank, port, log, stack, request["gpu"])
            worker.log.parent.mkdir(exist_ok=True)
            fds = [os.open(worker.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)]
            if self.host.config["raw"]:
                worker.progress, worker.is_mute = {"begun": True}, True
                self.unfenced[rank] = order["peers"]
            else:
                ours, theirs = (end.detach() for end in socket.socketpair())
                hear = partial(self._on_report, worker)
                worker.channel = Channel(self.poller, ours, os.dup(ours), hear, lambda: None)
                fds.append(theirs)
            self.workers[rank] = worker
            if self.host.copy:
                self.logs[rank] = LogStream(log, worker.identity, self.send)
            nccl = network.for_nccl(request["env"]["TF_CONFIG"]) if request["gpu"] else {}
            server.start({**request, "defaults": request["defaults"] | nccl, "type": "start", "attempt": attempt}, fds)

    def note_asked(self) -> None:
        for worker in self.alive():
            worker.was_asked = True

    def tell(self, order: messages.WorkerOrder) -> None:
        if order["type"] == "stop":
            self.note_asked()
        for worker in self.alive():
            if worker.pid is None:
                self._on_exit(worker, -signal.SIGTERM)
            elif worker.channel and not (worker.is_mute and worker.channel.closed):
                worker.channel.send(order)
            elif order["type"] == "stop":
                worker.signal(signal.SIGTERM)
                self.raw_kill_at = self.clock.now + RAW_GRACE

    def pin_up(self, report: reports.BoardLine) -> None:
        """Give this host's workers a line from another's. Only the agent writes this file, so it takes no lock."""
        with suppress(OSError), open(self.paths.relayed_board(report["attempt"]), "a") as file:
            file.write(report["line"])

    def dump_stack(self, rank: int) -> None:
        worker = self.workers[rank]
        worker.stack_deadline = self.clock.now
        if worker.stack.exists():  # the worker makes it once its handler is in place
            worker.stack_deadline += STACK_TIME
            worker.forget_stack()
            worker.ask_for_stack()

    def show_stacks(self, order: messages.StacksOrder) -> None:
        for rank in order["ranks"]:
            self.showings.append(self._show_stack(order["id"], rank, self.showings_of.get(rank)))
            self.showings_of[rank] = self.showings[-1]
        self.holds_back_kills |= order["id"] is None

    def _show_stack(self, id: str | None, rank: int, earlier: Iterator[None] | None) -> Iterator[None]:
        """One at a time for each worker, since each begins by emptying its file."""
        while earlier in self.showings:
            yield
        dump, why = "", "it is still starting, and has not come to the script"
        if worker := self.workers.get(rank):
            dump, why = yield from stacks.take(worker, raw=self.host.config["raw"], may_wake=id is None)
        stack = text.mask(stacks.render(dump, self._source_line), self.host.config["env"].values())
        if id is not None:
            pid = worker.pid if worker else None
            self.send({"type": "dump", "id": id, "rank": rank, "pid": pid, "stack": stack, "why": why})
        elif worker and worker.pid and not worker.exited:
            with suppress(OSError), open(worker.log, "a", encoding="utf-8", errors="replace") as log:
                log.write(f"\n{STACK_AT_STOP}\n{stack or f'No stack: {why}.'}\n")

    def _source_line(self, path: str, number: str) -> str:
        """From the copy that the worker runs, since the file may have been edited."""
        with suppress(OSError, ValueError, IndexError):
            pinned = self.paths.pinned_source(self.host.config["launch"], os.path.realpath(path))
            if path.endswith(".py"):
                return pinned.read_bytes().splitlines()[int(number) - 1].decode(errors="replace").strip()[:200]
        return ""

    def clear(self, attempt: int) -> None:
        self.clearing = attempt
        if self.server and not self.server.ready:
            self.server.cancel()
            for worker in self.workers.values():
                worker.exited = True
        self._kill_for_clearing()

    def _kill_for_clearing(self) -> None:
        for worker in [] if self.holds_back_kills else self.alive():
            worker.kill()
        self._finish_clearing()

    def _finish_clearing(self) -> None:
        if self.clearing is None or self.alive():
            return
        attempt, self.clearing = self.clearing, None
        for log in self.logs.values():
            log.send_rest()
        self._forget_workers()
        if self.server and self.server_is_stale:
            self.server.close()
            self.server = None
        self.send({"type": "cleared", "attempt": attempt})

    def _forget_workers(self) -> None:
        for worker in self.workers.values():
            if worker.channel:
                worker.channel.close()
        self.paths.clear_scratch(self.attempt + 1)
        self.logs = {}
        if self.reservation:
            self.reservation.release()
        self.workers, self.unfenced, self.reservation, self.raw_kill_at = {}, {}, None, None

    # The fork server

    def start_server(self) -> ForkClient:
        self.server = ForkClient(self.poller, self.host, self.import_env, self._on_reply, self._on_server_lost)
        self.server_is_stale = False
        return self.server

    def _on_reply(self, message: messages.ForkReply) -> None:
        assert self.server
        if message["type"] == "ready":
            self.server.mark_ready()
            return
        worker = self.workers.get(message["rank"])
        if not worker or worker.attempt != message["attempt"] or worker.exited:
            if message["type"] == "started":
                processes.send(message["pid"])
        elif message["type"] == "started":
            worker.pid = message["pid"]
            self.send(message)
            if self.clearing is not None:
                worker.kill()
        else:
            self._on_exit(worker, message["code"])

    def _on_server_lost(self) -> None:
        assert self.server
        server, self.server = self.server, None
        server.close()
        code = server.process.returncode
        if not server.ready and code not in (-signal.SIGKILL, -signal.SIGTERM):
            log = self.paths.agent_log(self.host.name)
            reason = f"{self.host.python} ended with status {code} while it started up (see {log})"
            self.send({"type": "unusable", "reason": reason})
        for worker in self.alive():
            worker.kill()
            self._on_exit(worker, -signal.SIGKILL)

    # Workers

    def _on_report(self, worker: WorkerProcess, decoded: Any) -> None:
        report: reports.Report = decoded | worker.identity
        match report["type"]:
            case "progress":
                del decoded["type"]
                worker.progress, worker.reported_at, worker.is_mute = decoded, time.monotonic(), False
            case "exec":
                worker.is_mute = True
            case "interrupted":
                worker.was_asked = True
            case "import_env":
                self.import_env, self.server_is_stale = report["env"], True
            case "done" | "stopped" | "error" | "again":
                self._send_last(worker, report)
            case _:
                self.send(report)

    def _send_last(self, worker: WorkerProcess, news: messages.WorkerNews) -> None:
        """Send what may be a worker's last news, after the step at which it happened and the rest of its log."""
        self.send({"type": "beat", "workers": [worker.row()]})
        if worker.rank in self.logs:
            self.logs[worker.rank].send_rest()
        if news["type"] == "error":
            news["tail"] = worker.tail() if self.host.copy else ""
        news["attempt"], news["rank"] = worker.attempt, worker.rank
        self.send(news)

    def _on_exit(self, worker: WorkerProcess, code: int) -> None:
        if worker.channel:
            worker.channel.drain()
        worker.exited = True
        if self.clearing is None:
            oom = code == -signal.SIGKILL and machine.oom_kills() > self.oom_kills
            tail = worker.tail() if code else ""
            if worker.is_mute and code == 0 and not worker.was_asked:
                self._send_last(worker, {"type": "done"})
            exited = messages.WorkerExited(type="exited", code=code, asked=worker.was_asked, oom=oom, peak=worker.peak)
            self._send_last(worker, {**exited, "tail": tail})
        self._finish_clearing()

    def sample(self, now: float) -> list[reports.BeatRow]:
        for worker in self.alive():
            worker.sample(now)
            if worker.is_frozen(now) and not worker.frozen_reported:
                worker.frozen_reported = True
                self._send_last(worker, {"type": "frozen"})
            if self.raw_kill_at is not None and now > self.raw_kill_at:
                worker.kill()  # TensorFlow swallows SIGTERM once a strategy is built
        if self.server and (found := usage.sample(self.server.process.pid)):
            self.server_stopped_since = (self.server_stopped_since or now) if found.stopped else None
            if now - (self.server_stopped_since or now) > FROZEN_TIME:
                self.server.process.send_signal(signal.SIGCONT)  # frozen, it could not report exits
        return [worker.row() for worker in self.alive() if worker.pid]

    def _send_stacks(self, now: float) -> None:
        for worker in self.workers.values():
            if worker.stack_deadline is not None:
                stack = worker.read_stack()
                if now >= worker.stack_deadline or 0 < len(stack) == worker.stack_size:
                    worker.stack_deadline = None
                    self.send({"type": "stack", "stack": stack, **worker.identity})
                worker.stack_size = len(stack)

    def _fence_raw_workers(self) -> None:
        for rank, peers in list(self.unfenced.items()):
            worker = self.workers[rank]
            try:
                if worker.exited or (worker.pid and fence.close_from_outside(worker.pid, worker.port, peers)):
                    del self.unfenced[rank]
            except OSError as error:
                del self.unfenced[rank]
                notice = f"under --raw, TensorFlow's ports stay open to other machines here ({error.strerror})"
                self.send({"type": "notice", "message": notice})

    def shut_down(self) -> None:
        for worker in self.alive():
            worker.kill()
        deadline = time.monotonic() + 1
        while any(worker.pid for worker in self.alive()) and time.monotonic() < deadline:
            self.poller.poll(0.05)
        if self.server:
            self.server.close()
        if self.host.lock is not None:
            self._forget_workers()
