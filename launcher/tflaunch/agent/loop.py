"""The agent's one loop. When its pipe closes or goes silent, it ends its workers and exits."""

from __future__ import annotations

import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tflaunch import fence
from tflaunch.agent import machine, usage
from tflaunch.agent.ports import Reservation
from tflaunch.agent.starter import Starter
from tflaunch.agent.workers import FROZEN_TIME, Worker
from tflaunch.channel import Channel, Poller
from tflaunch.protocol import BEAT_INTERVAL, Message
from tflaunch.store.files import try_lock
from tflaunch.store.paths import RunPaths

ORPHAN_GRACE = 3.0  # for a last checkpoint, once the supervisor has gone
STACK_TIME = 1.0
MAX_BACKLOG = 2**20


class Agent:
    def __init__(self) -> None:
        self.poller = Poller()
        self.supervisor = Channel(self.poller, os.dup(0), os.dup(1), self._on_order, self._leave)
        self.config: Message = {}
        self.lock: int | None = None
        self.starter: Starter | None = None
        self.import_env: dict[str, str] | None = None
        self.starter_is_stale = False
        self.starter_stopped_since: float | None = None
        self.reservation: Reservation | None = None
        self.workers: dict[int, Worker] = {}
        self.unfenced: dict[int, list[str]] = {}
        self.clearing: int | None = None
        self.leave_at: float | None = None
        self.raw_kill_at: float | None = None
        self.oom_kills = 0

    @property
    def paths(self) -> RunPaths:
        return RunPaths(Path(self.config["run_dir"]))

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "leave_at", 0.0))
        next_beat = 0.0
        try:
            while self.leave_at is None or (time.monotonic() < self.leave_at and self._alive()):
                hurried = self.unfenced or self.lock is None or any(w.stack_deadline for w in self.workers.values())
                self.poller.poll(0.01 if hurried else BEAT_INTERVAL / 2)
                now = time.monotonic()
                self._take_over()
                self._fence_raw_workers()
                self._send_stacks(now)
                if now >= next_beat and self.lock is not None:
                    next_beat = now + BEAT_INTERVAL
                    self._beat(now)
        finally:
            self._shut_down()

    def _alive(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.exited]

    # Orders

    def _on_order(self, message: Message) -> None:
        try:
            getattr(self, "_on_" + message["type"])(message)
        except OSError as error:
            self._unusable(f"{error.filename or message['type']}: {error.strerror}")

    def _on_ping(self, message: Message) -> None:
        pass

    def _on_configure(self, message: Message) -> None:
        self.config = message
        self.paths.create()

    def _take_over(self) -> None:
        """An earlier agent of this run may still be ending its workers. Its lock lasts until they are gone."""
        if self.lock is not None or not self.config:
            return
        self.lock = try_lock(self.paths.agent_lock(self.config["host"]))
        if self.lock is None:
            return
        self.paths.clear_scratch()
        try:
            self._new_starter()
        except OSError as error:
            self._unusable(f"{error.filename}: {error.strerror}")
            return
        found = machine.inspect({**os.environ, **self.config["env"]})
        self.supervisor.send({"type": "ready", "machine": asdict(found), "pid": os.getpid()})
        if not (hasattr(os, "sched_setaffinity") and fence.SUPPORTED):
            notice = "this system cannot pin workers to cores, or close TensorFlow's ports to other machines"
            self.supervisor.send({"type": "notice", "message": notice})

    def _on_reserve(self, message: Message) -> None:
        self.reservation = Reservation(message["count"])
        self.supervisor.send({"type": "ports", "attempt": message["attempt"], "ports": self.reservation.ports})

    def _on_launch(self, message: Message) -> None:
        assert self.reservation
        attempt, starter = message["attempt"], self.starter or self._new_starter()
        self.paths.scratch(attempt).mkdir(exist_ok=True)
        self.oom_kills = machine.oom_kills()
        self.reservation.hand_over()
        for request, port in zip(message["workers"], self.reservation.ports, strict=True):
            rank = request["rank"]
            worker = Worker(
                attempt, rank, port, self.paths.worker_log(attempt, rank), self.paths.worker_stack(attempt, rank)
            )
            worker.log.parent.mkdir(exist_ok=True)
            fds = [os.open(worker.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)]
            if self.config["raw"]:
                worker.progress = {"begun": True}
                self.unfenced[rank] = message["peers"]
            else:
                ours, theirs = (end.detach() for end in socket.socketpair())
                worker.channel = Channel(
                    self.poller, ours, os.dup(ours), partial(self._on_report, worker), lambda: None
                )
                fds.append(theirs)
            self.workers[rank] = worker
            starter.start({**request, "type": "start", "attempt": attempt}, fds)

    def _on_tell(self, message: Message) -> None:
        for worker in self._alive():
            if worker.pid is None:
                self._on_exit(worker, -signal.SIGTERM)
            elif worker.channel:
                worker.channel.send(message["message"])
            elif message["message"]["type"] == "stop":
                worker.signal(signal.SIGTERM)
                self.raw_kill_at = time.monotonic() + ORPHAN_GRACE

    def _on_stack(self, message: Message) -> None:
        worker = self.workers[message["rank"]]
        worker.stack_deadline = time.monotonic()
        if worker.stack.exists():  # the worker makes it once its handler is in place
            worker.stack_deadline += STACK_TIME
            worker.signal(signal.SIGUSR2)
            worker.signal(signal.SIGCONT)

    def _on_clear(self, message: Message) -> None:
        self.clearing = message["attempt"]
        if self.starter and not self.starter.ready:
            self.starter.cancel()
            for worker in self.workers.values():
                worker.exited = True
        for worker in self._alive():
            worker.kill()
        self._finish_clearing()

    def _finish_clearing(self) -> None:
        if self.clearing is None or self._alive():
            return
        attempt, self.clearing = self.clearing, None
        self._forget_workers()
        if self.starter and self.starter_is_stale:
            self.starter.close()
            self.starter = None
        self.supervisor.send({"type": "cleared", "attempt": attempt})

    def _forget_workers(self) -> None:
        for worker in self.workers.values():
            if worker.channel:
                worker.channel.close()
        self.paths.clear_scratch()
        if self.reservation:
            self.reservation.release()
        self.workers, self.unfenced, self.reservation, self.raw_kill_at = {}, {}, None, None

    # The fork server

    def _new_starter(self) -> Starter:
        assert self.lock is not None
        self.starter = Starter(
            self.poller, self.config, self.import_env, self.lock, self._on_news, self._on_starter_lost
        )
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
            self.supervisor.send(message)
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
            log = self.paths.agent_log(self.config["host"])
            self._unusable(f"{self.config['python']} ended with status {code} while it started up (see {log})")
        for worker in self._alive():
            worker.kill()
            self._on_exit(worker, -signal.SIGKILL)

    # Workers

    def _on_report(self, worker: Worker, message: Message) -> None:
        if message["type"] == "progress":
            worker.progress = {key: value for key, value in message.items() if key != "type"}
        elif message["type"] == "import_env":
            self.import_env, self.starter_is_stale = message["env"], True
        else:
            self._relay(worker, message)

    def _relay(self, worker: Worker, message: Message) -> None:
        if message["type"] in ("done", "error", "stopped", "exited", "frozen"):
            self.supervisor.send({"type": "beat", "workers": [worker.row()]})  # for the step at which it happened
        self.supervisor.send({**message, "attempt": worker.attempt, "rank": worker.rank})

    def _on_exit(self, worker: Worker, code: int) -> None:
        if worker.channel:
            worker.channel.drain()
        worker.exited = True
        if self.clearing is None:
            oom = code == -signal.SIGKILL and machine.oom_kills() > self.oom_kills
            tail = worker.tail() if code else ""
            self._relay(worker, {"type": "exited", "code": code, "oom": oom, "peak": worker.peak, "tail": tail})
        self._finish_clearing()

    def _beat(self, now: float) -> None:
        for worker in self._alive():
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
        if self.supervisor.backlog < MAX_BACKLOG:
            self.supervisor.send({"type": "beat", "workers": [worker.row() for worker in self._alive() if worker.pid]})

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
                self.supervisor.send({"type": "notice", "message": notice})

    def _unusable(self, why: str) -> None:
        self.supervisor.send({"type": "unusable", "message": f"cannot start workers on {self.config['host']}: {why}."})

    # The end

    def _leave(self) -> None:
        self.leave_at = time.monotonic() + ORPHAN_GRACE
        self._on_tell({"message": {"type": "stop"}})

    def _shut_down(self) -> None:
        for worker in self._alive():
            worker.kill()
        deadline = time.monotonic() + 1
        while any(worker.pid for worker in self._alive()) and time.monotonic() < deadline:
            self.poller.poll(0.05)
        if self.starter:
            self.starter.close()
        if self.lock is not None:
            self._forget_workers()


def main() -> None:
    Agent().run()
