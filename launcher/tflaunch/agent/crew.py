"""A host's workers and their fork server, from one attempt to the next."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tflaunch import fence
from tflaunch.agent import machine, usage
from tflaunch.agent.courier import LogStream
from tflaunch.agent.ports import Reservation
from tflaunch.agent.preparation import Host
from tflaunch.agent.starter import Starter
from tflaunch.agent.workers import FROZEN_TIME, Worker
from tflaunch.clock import Clock
from tflaunch.wire.channel import Channel, Poller
from tflaunch.wire.protocol import Message

RAW_GRACE = 3.0
STACK_TIME = 1.0


class Crew:
    def __init__(self, poller: Poller, clock: Clock, host: Host, send: Callable[[Message], None]) -> None:
        self.clock = clock
        self.poller, self.host, self.paths, self.send = poller, host, host.paths, send
        self.starter: Starter | None = None
        self.import_env: dict[str, str] | None = None
        self.starter_is_stale = False
        self.starter_stopped_since: float | None = None
        self.reservation: Reservation | None = None
        self.workers: dict[int, Worker] = {}
        self.logs: dict[int, LogStream] = {}
        self.unfenced: dict[int, list[str]] = {}
        self.clearing: int | None = None
        self.raw_kill_at: float | None = None
        self.oom_kills = 0
        self.attempt = -1

    def alive(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.exited]

    @property
    def is_hurried(self) -> bool:
        return bool(self.unfenced) or any(worker.stack_deadline for worker in self.workers.values())

    def attend(self, now: float) -> None:
        self._fence_raw_workers()
        self._send_stacks(now)

    # Orders

    def on_reserve(self, message: Message) -> None:
        self.reservation = Reservation(message["count"], message["range"])
        self.send({"type": "ports", "attempt": message["attempt"], "ports": self.reservation.ports})

    def on_launch(self, message: Message) -> None:
        assert self.reservation
        attempt, starter = message["attempt"], self.starter or self.new_starter()
        self.paths.scratch(attempt).mkdir(exist_ok=True)
        self.attempt, self.oom_kills = attempt, machine.oom_kills()
        self.reservation.hand_over()
        for request, port in zip(message["workers"], self.reservation.ports, strict=True):
            rank = request["rank"]
            worker = Worker(
                attempt, rank, port, self.paths.worker_log(attempt, rank), self.paths.worker_stack(attempt, rank)
            )
            worker.log.parent.mkdir(exist_ok=True)
            fds = [os.open(worker.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)]
            if self.host.config["raw"]:
                worker.progress, worker.is_mute = {"begun": True}, True
                self.unfenced[rank] = message["peers"]
            else:
                ours, theirs = (end.detach() for end in socket.socketpair())
                worker.channel = Channel(
                    self.poller, ours, os.dup(ours), partial(self._on_report, worker), lambda: None
                )
                fds.append(theirs)
            self.workers[rank] = worker
            if self.host.copy:
                self.logs[rank] = LogStream(worker.log, attempt, rank, self.send)
            starter.start({**request, "type": "start", "attempt": attempt}, fds)

    def note_asked(self) -> None:
        for worker in self.alive():
            worker.was_asked = True

    def on_tell(self, message: Message) -> None:
        if message["message"]["type"] == "stop":
            self.note_asked()
        for worker in self.alive():
            if worker.pid is None:
                self._on_exit(worker, -signal.SIGTERM)
            elif worker.channel and not (worker.is_mute and worker.channel.closed):
                worker.channel.send(message["message"])
            elif message["message"]["type"] == "stop":
                worker.signal(signal.SIGTERM)
                self.raw_kill_at = self.clock.now + RAW_GRACE

    def on_stack(self, message: Message) -> None:
        worker = self.workers[message["rank"]]
        worker.stack_deadline = self.clock.now
        if worker.stack.exists():  # the worker makes it once its handler is in place
            worker.stack_deadline += STACK_TIME
            worker.signal(signal.SIGUSR2)
            worker.signal(signal.SIGCONT)

    def on_clear(self, message: Message) -> None:
        self.clearing = message["attempt"]
        if self.starter and not self.starter.ready:
            self.starter.cancel()
            for worker in self.workers.values():
                worker.exited = True
        for worker in self.alive():
            worker.kill()
        self._finish_clearing()

    def _finish_clearing(self) -> None:
        if self.clearing is None or self.alive():
            return
        attempt, self.clearing = self.clearing, None
        for log in self.logs.values():
            log.send_rest()
        self._forget_workers()
        if self.starter and self.starter_is_stale:
            self.starter.close()
            self.starter = None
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

    def new_starter(self) -> Starter:
        self.starter = Starter(self.poller, self.host, self.import_env, self._on_news, self._on_starter_lost)
        self.starter_is_stale = False
        return self.starter

    def _on_news(self, message: Message) -> None:
        assert self.starter
        if message["type"] == "ready":
            self.starter.mark_ready()
            return
        worker = self.workers.get(message["rank"])
        if not worker or worker.attempt != message["attempt"] or worker.exited:
            if message["type"] == "started":
                with suppress(OSError):
                    os.kill(message["pid"], signal.SIGKILL)
        elif message["type"] == "started":
            worker.pid = message["pid"]
            self.send(message)
            if self.clearing is not None:
                worker.kill()
        else:
            self._on_exit(worker, message["code"])

    def _on_starter_lost(self) -> None:
        assert self.starter
        starter, self.starter = self.starter, None
        starter.close()
        code = starter.process.returncode
        if not starter.ready and code not in (-signal.SIGKILL, -signal.SIGTERM):
            log = self.paths.agent_log(self.host.name)
            self.send(
                {
                    "type": "unusable",
                    "reason": f"{self.host.python} ended with status {code} while it started up (see {log})",
                }
            )
        for worker in self.alive():
            worker.kill()
            self._on_exit(worker, -signal.SIGKILL)

    # Workers

    def _on_report(self, worker: Worker, message: Message) -> None:
        if message["type"] == "progress":
            worker.progress = {key: value for key, value in message.items() if key != "type"}
            worker.reported_at, worker.is_mute = time.monotonic(), False
        elif message["type"] == "exec":
            worker.is_mute = True
        elif message["type"] == "interrupted":
            worker.was_asked = True
        elif message["type"] == "import_env":
            self.import_env, self.starter_is_stale = message["env"], True
        else:
            self._relay(worker, message)

    def _relay(self, worker: Worker, message: Message) -> None:
        if message["type"] in ("done", "error", "stopped", "exited", "frozen"):
            self.send({"type": "beat", "workers": [worker.row()]})  # for the step at which it happened
            if worker.rank in self.logs:
                self.logs[worker.rank].send_rest()
        if message["type"] == "error":
            message = {**message, "tail": worker.tail() if self.host.copy else ""}
        self.send({**message, "attempt": worker.attempt, "rank": worker.rank})

    def _on_exit(self, worker: Worker, code: int) -> None:
        if worker.channel:
            worker.channel.drain()
        worker.exited = True
        if self.clearing is None:
            oom = code == -signal.SIGKILL and machine.oom_kills() > self.oom_kills
            tail = worker.tail() if code else ""
            if worker.is_mute and code == 0 and not worker.was_asked:
                self._relay(worker, {"type": "done"})
            facts = {"code": code, "asked": worker.was_asked, "oom": oom, "peak": worker.peak, "tail": tail}
            self._relay(worker, {"type": "exited", **facts})
        self._finish_clearing()

    def sample(self, now: float) -> list[Message]:
        for worker in self.alive():
            worker.sample(now)
            if worker.is_frozen(now) and not worker.frozen_reported:
                worker.frozen_reported = True
                self._relay(worker, {"type": "frozen"})
            if self.raw_kill_at is not None and now > self.raw_kill_at:
                worker.kill()  # TensorFlow swallows SIGTERM once a strategy is built
        if self.starter and (found := usage.sample(self.starter.process.pid)):
            self.starter_stopped_since = (self.starter_stopped_since or now) if found.stopped else None
            if now - (self.starter_stopped_since or now) > FROZEN_TIME:
                self.starter.process.send_signal(signal.SIGCONT)  # frozen, it could not report exits
        return [worker.row() for worker in self.alive() if worker.pid]

    def _send_stacks(self, now: float) -> None:
        for worker in self.workers.values():
            if worker.stack_deadline is not None:
                stack = worker.read_stack()
                if now >= worker.stack_deadline or 0 < len(stack) == worker.stack_size:
                    worker.stack_deadline = None
                    self._relay(worker, {"type": "stack", "stack": stack})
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
        if self.starter:
            self.starter.close()
        if self.host.lock is not None:
            self._forget_workers()
