"""The supervisor's one loop: events go to the policy, and its actions go to the agents and the journal."""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tflaunch.clock import Clock
from tflaunch.config import placement
from tflaunch.config.config import RunConfig
from tflaunch.errors import UsageError
from tflaunch.store import checkpoints, ownership, runs, stored
from tflaunch.store.files import write_atomically
from tflaunch.store.journal import JournalWriter
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor.connection import Connection, Context, version_mismatch
from tflaunch.supervisor.launcher import Conversation, Launcher
from tflaunch.supervisor.policy import decide
from tflaunch.supervisor.recorder import Recorder
from tflaunch.supervisor.state import Action, Connect, Disconnect, Host, Launch, Limits, Outcome, Record, Send, State
from tflaunch.transports import shipment, slurm
from tflaunch.wire.channel import Poller
from tflaunch.wire.protocol import JOURNALED, REPLIES, Message

TICK = 0.1
PING_INTERVAL = 1.0
AGENT_EXIT_TIME = 5.0


class Supervisor:
    def __init__(
        self,
        paths: RunPaths,
        *,
        fresh: bool,
        config: RunConfig | None = None,
        env: dict[str, str] | None = None,
        launch: int | None = None,
    ) -> None:
        """With `launch`, it goes on with the code of an earlier attempt, as an automatic restart does."""
        self.paths = paths
        self.config = config = config or stored.config(paths)
        env = stored.env(paths) if env is None else env
        if config.in_allocation:
            config.hosts = slurm.nodes(config.hosts[0])
        self.hosts = {host.name: host for host in config.hosts}
        self.recorder = Recorder(JournalWriter(paths), env.values())
        self.summary = self.recorder.journal.summary
        first = self.summary.next_attempt
        self.was_cut_off = bool(self.summary.workers) and not self.summary.ended
        self.was_asked_to_stop = False
        self.state = State(
            Limits(config.max_restarts, config.hang_timeout, config.min_workers),
            config.workers,
            {
                host.name: Host(
                    config.has_remote_hosts and not host.is_local, host.spare, host.workers or len(host.gpus or [0])
                )
                for host in config.hosts
            },
            attempt=first - 1,
            next_is_restart=self.summary.launched and (launch in (None, first) or self.was_cut_off),
        )
        self.recorder.record("supervisor", {"pid": os.getpid(), "fresh": fresh})
        files = shipment.gather(config) if config.has_remote_hosts else None
        self.context = Context(Poller(), paths, config, env, first if launch is None else launch, files)
        checkpoints.sweep(self.context.checkpoints, checkpoints.OUTGOING)
        self.events: deque[Message] = deque([{"type": "begin"}])
        self.connections: dict[str, Connection] = {}
        self.launcher = Launcher(
            self.context, self.connections, lambda message: self._receive(message.get("host", ""), message)
        )
        self.conversation: Conversation | None = None
        self.reference: Connection | None = None  # whose versions the other hosts must have
        self.script_digest = config.script_digest()
        self.now = 0.0

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.on_signal)
        with runs.no_remains(self.paths):
            try:
                self._loop()
            finally:
                self.close_connections()
        assert self.state.outcome
        self.conclude(self.state.outcome)
        self.recorder.journal.close()

    def on_signal(self, *_: Any) -> None:
        self.events.append({"type": "stop"})

    def conclude(self, outcome: Outcome) -> None:
        self.recorder.record("state", {"state": outcome.state, "message": outcome.message})

    def broadcast(self, message: Message) -> None:
        for connection in self.connections.values():
            connection.send(message)

    def attend(self) -> None:
        if self.conversation and self.state.phase == "running":
            self.conversation.advance()

    def _loop(self) -> None:
        clock, next_tick, next_ping = Clock(), 0.0, 0.0
        sending = False
        while self.state.phase != "ended":
            self.context.poller.poll(0 if self.events or sending else TICK)
            if paused := clock.advance():
                self.events.appendleft({"type": "woke", "seconds": paused})
            self.now = clock.now
            if self.now >= next_ping:
                next_ping = self.now + PING_INTERVAL
                self.broadcast({"type": "ping"})
                self._keep_checkpoint_dir()
            if self.now >= next_tick:
                next_tick = self.now + TICK
                self._take_requests()
                self.events.append({"type": "tick"})
                self.recorder.tick(self.now)
            while self.events:
                self.state, actions = self._decide(self.events.popleft())
                for action in actions:
                    self._act(action)
            self.attend()
            sending = self.context.pump()

    def _decide(self, event: Message) -> tuple[State, list[Action]]:
        return decide(self.state, event, self.now)

    def _keep_checkpoint_dir(self) -> None:
        """It can be deleted and claimed by another run while this one trains, or waits in a queue."""
        if (folder := self.config.checkpoint_dir) and os.path.isdir(folder) and not self.state.outcome:
            owner = ownership.Owner.here(self.config.run_id, self.paths.root)
            try:
                with suppress(OSError):
                    ownership.claim(Path(folder), owner, known_step=self.summary.checkpoint_step)
            except UsageError as error:
                self.events.append({"type": "abort", "message": str(error)})

    def _take_requests(self) -> None:
        if self.recorder.journal.is_deleted:
            # The stop spares the wait for a remote chief's files, which have nowhere to go.
            self.events += [{"type": "abort", "message": runs.DELETED}, {"type": "stop", "force": True}]
            return
        for request in runs.take_requests(self.paths):
            self.events.append(request)
            self.was_asked_to_stop |= request["type"] == "stop"
            if not self.config.external:  # by these, a waiting `scale` learns that it has been overridden
                self.recorder.record("request", {"request": request})
            if request["type"] == "scale":  # a later `restart` keeps the new size
                self.config.workers = request["workers"]
                with suppress(OSError):  # the file's time says which run was last started
                    write_atomically(self.paths.config, self.config.to_json(), keep_time=True)

    def _act(self, action: Action) -> None:
        match action:
            case Record(type, fields):
                self.recorder.record(type, fields)
            case Send(host, message) if host in self.connections:
                self.connections[host].send(message)
            case Connect(host):
                self.connections[host] = Connection(self.context, self.hosts[host], partial(self._receive, host))
            case Disconnect(host) if host in self.connections:
                connection = self.connections.pop(host)
                connection.close()
                connection.link.kill()
                if self.conversation:
                    self.conversation.forget(host)
            case Launch(attempt, hosts):
                self._launch(attempt, hosts)

    def _launch(self, attempt: int, hosts: tuple[str, ...]) -> None:
        # Other workers run their sources as first read, but nothing is loaded into a raw one.
        if self.config.raw and self.config.script_digest() != self.script_digest:
            reason = f"{self.config.script} has changed since the run began. `tflaunch restart` takes the edits"
            self.events.append({"type": "abort", "message": reason})
            self.conversation = None
        else:
            steps = self.launcher.steps(attempt, hosts, self.summary)
            self.conversation = Conversation(steps, self.connections, attempt)

    def _receive(self, host: str, message: Message) -> None:
        type = message["type"]
        if type in JOURNALED:
            self.recorder.record(type, {key: value for key, value in message.items() if key != "type"})
            if type == "checkpoint" and self.config.has_remote_hosts and self.hosts[host].is_local:
                self._copy_checkpoint_out()
        elif message.get("attempt", self.state.attempt) != self.state.attempt:
            return
        elif type in REPLIES:
            if self.conversation:
                self.conversation.hear(host, message)
        elif type == "started":
            self.recorder.record("worker", {"rank": message["rank"], "state": "starting", "pid": message["pid"]})
        elif type == "ready":
            self._admit(host)
        elif type == "terminated":
            self.on_signal()
        else:
            if type == "beat" and self.state.phase in ("running", "judging"):
                for row in message["workers"]:
                    if row["attempt"] == self.state.attempt:
                        self.recorder.note_progress(row)
            self.events.append({**message, "host": host})

    def _admit(self, name: str) -> None:
        connection = self.connections[name]
        host = connection.host
        if self.reference is None or (self.reference.host.spare and not host.spare and not self.state.ranks):
            other, self.reference = self.reference, connection
            if other and (reason := version_mismatch(other.facts, name, connection.facts)):
                self.events.append({"type": "unusable", "host": other.host.name, "reason": reason})
        if reason := version_mismatch(connection.facts, self.reference.host.name, self.reference.facts):
            self.events.append({"type": "unusable", "host": host.name, "reason": reason})
        else:
            self.events.append({"type": "ready", "host": host.name, "slots": placement.slots(host, connection.machine)})

    def _copy_checkpoint_out(self) -> None:
        """A remote chief sends its checkpoints here. Those of a local chief go to another machine."""
        other = next((other for other in self.connections.values() if other.facts and other.needs_copies), None)
        if other:
            other.mirror.push()

    def close_connections(self) -> None:
        for connection in self.connections.values():
            connection.close()
        deadline = time.monotonic() + AGENT_EXIT_TIME
        for connection in self.connections.values():
            connection.link.wait(deadline if connection.has_answered else 0.0)
