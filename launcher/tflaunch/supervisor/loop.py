"""The supervisor's one loop: events go to the policy, and its actions go to the agents and the journal."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import time
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path

from tflaunch.channel import Poller
from tflaunch.protocol import JOURNALED, Message, WorkerSettings
from tflaunch.spec import placement
from tflaunch.spec.config import RunConfig
from tflaunch.spec.placement import Machine
from tflaunch.store import runs
from tflaunch.store.files import write_atomically
from tflaunch.store.journal import JournalWriter
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor import launches
from tflaunch.supervisor.policy import decide
from tflaunch.supervisor.recorder import Recorder
from tflaunch.supervisor.state import Action, Connect, Disconnect, Host, Launch, Limits, Record, Send, State
from tflaunch.transports import local
from tflaunch.transports.link import Link

TICK = 0.1
PING_INTERVAL = 1.0
STALL = 2.0
AGENT_EXIT_TIME = 5.0


class Supervisor:
    def __init__(self, paths: RunPaths, *, fresh: bool) -> None:
        self.paths = paths
        self.config = config = RunConfig.from_json(paths.config.read_bytes())
        self.env: dict[str, str] = json.loads(paths.env.read_bytes())
        self.hosts = {host.name: host for host in config.hosts}
        self.recorder = Recorder(JournalWriter(paths), self.env.values())
        self.summary = self.recorder.journal.summary
        self.first_attempt = self.summary.attempt + 1 if self.summary.launched else 0
        self.state = State(
            Limits(config.max_restarts, config.hang_timeout),
            config.workers,
            {name: Host() for name in self.hosts},
            attempt=self.first_attempt - 1,
            next_is_restart=self.summary.launched,
        )
        self.poller = Poller()
        self.events: deque[Message] = deque([{"type": "begin"}])
        self.links: dict[str, Link] = {}
        self.machines: dict[str, Machine] = {}
        self.seats: dict[str, list[launches.Seat]] = {}
        self.ports: dict[str, list[int]] = {}
        self.script_digest = self._digest_script()
        self.now = 0.0
        self.recorder.record("supervisor", {"pid": os.getpid(), "fresh": fresh})

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.events.append({"type": "stop"}))
        try:
            self._loop()
        finally:
            self._close_links()
        assert self.state.outcome
        self.recorder.record("state", {"state": self.state.outcome.state, "message": self.state.outcome.message})
        self.recorder.journal.close()

    def _loop(self) -> None:
        last, next_tick, next_ping = time.monotonic(), 0.0, 0.0
        while self.state.phase != "ended":
            self.poller.poll(0 if self.events else TICK)
            # Time in which this process did not run, as under SIGSTOP, must not count against the workers.
            clock = time.monotonic()
            self.now, last = self.now + min(clock - last, STALL), clock
            if self.now >= next_ping:
                next_ping = self.now + PING_INTERVAL
                for link in self.links.values():
                    link.send({"type": "ping"})
            if self.now >= next_tick:
                next_tick = self.now + TICK
                self._take_requests()
                self.events.append({"type": "tick"})
                self.recorder.tick(self.now)
            while self.events:
                self.state, actions = decide(self.state, self.events.popleft(), self.now)
                for action in actions:
                    self._act(action)

    def _take_requests(self) -> None:
        for request in runs.take_requests(self.paths):
            self.events.append(request)
            if request["type"] == "scale":  # a later `restart` keeps the new size
                self.config.workers = request["workers"]
                with suppress(OSError):
                    write_atomically(self.paths.config, self.config.to_json())

    def _act(self, action: Action) -> None:
        match action:
            case Record(type, fields):
                self.recorder.record(type, fields)
            case Send(host, message) if host in self.links:
                self.links[host].send(message)
            case Connect(host):
                self._connect(host)
            case Disconnect(host) if host in self.links:
                self.links.pop(host).kill()
            case Launch(attempt, hosts):
                self._reserve(attempt, hosts)

    def _connect(self, name: str) -> None:
        def on_close(reason: str) -> None:
            self.events.append({"type": "lost", "host": name, "reason": reason})

        config = self.config
        link = Link(self.poller, local.command(), self.paths.agent_log(name), partial(self._receive, name), on_close)
        self.links[name] = link
        link.send(
            {
                "type": "configure",
                "host": name,
                "run_dir": str(self.paths.root),
                "project": config.project,
                "python": self.hosts[name].python,
                "argv": [config.script, *config.args],
                "env": self.env,
                "seed": config.training.seed,
                "raw": config.raw,
            }
        )

    def _receive(self, host: str, message: Message) -> None:
        type = message["type"]
        current = message.get("attempt", self.state.attempt) == self.state.attempt
        if type in JOURNALED:
            self.recorder.record(type, {key: value for key, value in message.items() if key != "type"})
        elif not current:
            return
        elif type == "ports":
            self.ports[host] = message["ports"]
            if len(self.ports) == len(self.seats) and self.state.phase == "running":
                self._launch()
        elif type == "started":
            self.recorder.record("worker", {"rank": message["rank"], "state": "starting", "pid": message["pid"]})
        elif type == "ready":
            self.machines[host] = Machine(**message["machine"])
            self.events.append(
                {"type": type, "host": host, "slots": placement.slots(self.hosts[host], self.machines[host])}
            )
        else:
            if type == "beat" and self.state.phase in ("running", "judging"):
                for row in message["workers"]:
                    if row["attempt"] == self.state.attempt:
                        self.recorder.note_progress(row)
            self.events.append({**message, "host": host})

    def _reserve(self, attempt: int, hosts: tuple[str, ...]) -> None:
        # Other workers run their sources as first read, but nothing is loaded into a raw one.
        if self.config.raw and self._digest_script() != self.script_digest:
            message = f"{self.config.script} has changed since the run began. `tflaunch restart` takes the edits."
            self.events.append({"type": "unusable", "host": hosts[0], "message": message})
            return
        self.seats, self.ports = {}, {}
        for seat in launches.seat(self.config, hosts, self.machines):
            self.seats.setdefault(seat.host.name, []).append(seat)
        for name, own in self.seats.items():
            self.links[name].send({"type": "reserve", "attempt": attempt, "count": len(own)})

    def _launch(self) -> None:
        config = self.config
        endpoints = [placement.endpoint("127.0.0.1", port) for name in self.seats for port in self.ports[name]]
        settings = WorkerSettings(
            run_dir=str(self.paths.root),
            checkpoint_dir=config.checkpoint_dir or str(self.paths.checkpoints),
            secret_keys=list(self.env),
            launch=self.first_attempt,
            expected_step=self.summary.checkpoint_step,
            nccl=launches.can_use_nccl([seat for own in self.seats.values() for seat in own]),
            training=config.training,
        )
        for name, own in self.seats.items():
            self.links[name].send(launches.launch_message(self.state.attempt, own, endpoints, settings, config.raw))

    def _digest_script(self) -> bytes | None:
        with suppress(OSError):
            return hashlib.sha256(Path(self.config.project, self.config.script).read_bytes()).digest()
        return None

    def _close_links(self) -> None:
        for link in self.links.values():
            link.close()
        deadline = time.monotonic() + AGENT_EXIT_TIME
        for link in self.links.values():
            link.wait(deadline)
