"""Rank 0: the supervisor of a group whose members come by themselves."""

from __future__ import annotations

import ipaddress
import signal
import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from tflaunch.backends.external import record as records
from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.door import Door, Line, identity
from tflaunch.backends.external.member import PORT_TIME, Member
from tflaunch.backends.external.output import FIRST_REMINDER, REMINDER, Output
from tflaunch.config.config import JOIN_SECRET_VARIABLE, RunConfig
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import EXIT_CODES, Event
from tflaunch.supervisor.connection import version_mismatch
from tflaunch.supervisor.loop import AGENT_EXIT_TIME, Supervisor
from tflaunch.supervisor.state import Action, Connect, Disconnect, Host, Launch, Outcome, Send, State
from tflaunch.wire.protocol import JOURNALED, Message

PROGRESS_INTERVAL = 1.0
MAX_REFUSALS_TOLD = 8
_REPORTS = (*JOURNALED, "ready", "beat", "started", "done", "stopped", "error", "exited", "frozen", "stack", "cleared")
_ABOUT_HOSTS = ("lost", "unusable", "pause", "terminated")
_NONSENSE = ValueError, LookupError, TypeError, AttributeError


def _checked_ready(message: Message) -> Message:
    """Its addresses will pass the port filter."""
    addresses = [str(ipaddress.ip_address(str(address))) for address in message["addresses"]]
    gpu = message.get("gpu") and str(message["gpu"])
    return {"type": "ready", "addresses": addresses, "versions": dict(message["versions"]), "gpu": gpu or None}


def _lost_for(host: str, error: Exception) -> Message:
    return {"type": "lost", "host": host, "reason": f"it sent a message that makes no sense ({type(error).__name__})"}


class Leader(Supervisor):
    def __init__(
        self,
        paths: RunPaths,
        config: RunConfig,
        env: dict[str, str],
        cluster: Cluster,
        record: records.Record,
        output: Output,
        *,
        fresh: bool,
        secret: str = "",
    ) -> None:
        super().__init__(paths, fresh=fresh, config=config, env=env)
        self.cluster, self.record, self.output = cluster, record, output
        self.members: dict[str, Member | Line] = {}
        self.facts: dict[str, Message] = {}
        self.door: Door | None = None
        self.secret = secret
        self.refused: set[str] = set()
        self.has_record = record.attempt >= 0
        self.remind_at, self.progress_at = FIRST_REMINDER, 0.0
        self.signalled: int | None = None
        self.state.limits = replace(self.state.limits, hosts_are_replaced=True)
        self.state.hosts = {endpoint: Host() for endpoint in cluster.endpoints}
        self.state.workers, self.state.next_is_restart = len(cluster.endpoints), self.was_cut_off
        self._begin_after(record.attempt)
        self.recorder.journal.listeners.append(self._tell)
        if self.was_cut_off:
            fault = {"rank": 0, "host": cluster.own, "kind": "host_lost", "detail": ""}
            message = f"rank 0 on {cluster.own} was lost, and has been started again."
            self.recorder.record("failure", {**fault, "attempt": self.summary.attempt, "message": message})

    @property
    def exit_code(self) -> int:
        return 128 + self.signalled if self.is_leaving and self.signalled else EXIT_CODES[self.summary.state]

    @property
    def is_leaving(self) -> bool:
        """Then the others wait for a new rank 0."""
        return bool(self.signalled and self.state.outcome and self.state.outcome.state == "stopped")

    def on_signal(self, number: int = signal.SIGTERM, *_: object) -> None:
        self.events.append({"type": "stop", "force": number == self.signalled == signal.SIGINT})
        self.signalled = number

    def _begin_after(self, attempt: int) -> None:
        if attempt > self.state.attempt:
            self.state.attempt, self.context.launch = attempt, attempt + 1

    # The group

    def attend(self) -> None:
        self.output.copy()
        absent = [endpoint for endpoint in self.cluster.endpoints[1:] if endpoint not in self.members]
        if self.door:
            self.door.attend(absent)
        if absent and self.state.phase == "waiting":
            self._open_door()
            if self.now > self.remind_at:
                self.remind_at = self.now + REMINDER
                self.output.say(f"waiting for {', '.join(absent[:4])}" + " and more" * (len(absent) > 4))
        else:
            self.remind_at = self.now + FIRST_REMINDER

    def _open_door(self) -> None:
        welcome = {"type": "welcome", "run": identity(self.config, self.cluster), "seed": self.config.training.seed}
        try:
            self.door = self.door or Door(
                self.context.poller, self.cluster, self.secret, welcome, self._let_in, self._on_refusal
            )
        except OSError as error:
            if self.now - self.state.waiting_since > PORT_TIME:
                self.events.append(
                    {"type": "abort", "message": f"cannot listen on {self.cluster.own}: {error.strerror}"}
                )

    def _close_door(self) -> None:
        if self.door:
            self.door.close()
        self.door = None

    def _on_refusal(self, address: str) -> None:
        if address not in self.refused and len(self.refused) < MAX_REFUSALS_TOLD:
            self.refused.add(address)
            self.output.say(
                f"turned away {address}, as no missing worker's host in TF_CONFIG has that address yet. "
                f"Workers behind NAT or a proxy need {JOIN_SECRET_VARIABLE}"
            )

    def _let_in(self, line: Line, hello: Message) -> None:
        host, attempt = hello["endpoint"], hello["attempt"]
        if attempt >= 0 and not self.has_record:
            message = (
                "the other workers have trained before, but this rank 0 has no checkpoints, so training starts over"
            )
            self.recorder.record("notice", {"message": f"{message}. Keep them on a shared --checkpoint-dir"})
        self._begin_after(attempt)
        line.on_message = partial(self._hear, host, self.cluster.endpoints.index(host))
        line.on_close = partial(self._receive, host, {"type": "lost", "reason": "its `tflaunch worker` has ended"})
        self.members[host] = line

    def _hear(self, host: str, rank: int, message: Message) -> None:
        """A follower speaks only for its own rank, and nonsense costs it its place and nothing more."""
        try:
            if message["type"] == "ready":
                message = _checked_ready(message)
            rows = message["workers"] if message["type"] == "beat" else [message]
            if any(row.get("rank", rank) != rank for row in rows):
                raise ValueError("another's rank")
            self._receive(host, message)
        except _NONSENSE as error:
            self.events.append(_lost_for(host, error))

    def _decide(self, event: Message) -> tuple[State, list[Action]]:
        try:
            return super()._decide(event)
        except _NONSENSE as error:
            if event.get("host") not in self.cluster.endpoints[1:]:
                raise
            return super()._decide(_lost_for(event["host"], error))

    def _receive(self, host: str, message: Message) -> None:
        if message["type"] == "ready":
            member = self.members[host]
            seen_as = [member.address] if isinstance(member, Line) else []
            self.facts[host] = {**message, "addresses": [*message["addresses"], *seen_as]}
            self._admit(host)
        elif message["type"] in (*_REPORTS, *_ABOUT_HOSTS):
            super()._receive(host, message)

    def _admit(self, host: str) -> None:
        own = self.cluster.own
        for other in [] if own not in self.facts else list(self.facts) if host == own else [host]:
            reason = version_mismatch(self.facts[other], own, self.facts[own])
            verdict = {"type": "unusable", "reason": reason} if reason else {"type": "ready", "slots": 1}
            self.events.append({**verdict, "host": other})

    def broadcast(self, message: Message) -> None:
        for member in self.members.values():
            member.send(message)

    def _act(self, action: Action) -> None:
        match action:
            case Connect(host) if host == self.cluster.own:
                self.members[host] = Member(self.context, self.cluster, self.output, partial(self._receive, host))
            case Connect():
                pass
            case Send(host, message) if host in self.members:
                is_last = bool(self.state.outcome) and not self.is_leaving
                self.members[host].send({**message, "is_last": is_last})
            case Disconnect(host) if host in self.members:
                member, state = self.members.pop(host), self.state.hosts[host]
                if state.is_unusable:
                    member.send({"type": "end", "code": 1, "message": f"{host} cannot be used: {state.reason}."})
                member.close()
                self.facts.pop(host, None)
            case Launch(attempt):
                self._close_door()
                self._launch_all(attempt)
            case _:
                super()._act(action)

    def _launch_all(self, attempt: int) -> None:
        self.record.attempt, self.has_record = attempt, True
        self._save_record()
        facts = [self.facts.get(endpoint, {}) for endpoint in self.cluster.endpoints]
        devices = {(self.cluster.address(rank)[0], one["gpu"]) for rank, one in enumerate(facts) if one.get("gpu")}
        order = {"type": "launch", "attempt": attempt, "launch": self.context.launch, "trackers": self.record.trackers}
        order.update(expected_step=self.summary.checkpoint_step, training=asdict(self.config.training))
        order.update(history=(len(self.summary.failures), self.summary.elapsed))
        peers = sorted({address for one in facts for address in one.get("addresses", [])})
        self.broadcast({**order, "peers": peers, "nccl": len(devices) == len(facts) > 1})

    def _save_record(self) -> None:
        with suppress(OSError):
            self.record.save(self.context.checkpoints)

    # Telling

    def _tell(self, event: Event) -> None:
        type = event["type"]
        if type == "tracker":
            self.record.trackers[event["name"]] = event["id"]
            self._save_record()
        elif type == "state" and self.is_leaving:
            event = {**event, "state": "recovering", "message": ""}
        elif type == "progress":
            if self.now - self.progress_at < PROGRESS_INTERVAL and event.get("step") != event.get("total_steps", 0):
                return
            self.progress_at = self.now
        self.output.event(event)
        if type in ("notice", "failure"):
            message = "warning: " * (type == "notice" and event.get("level") != "info") + event["message"]
        elif type == "resumed":
            message = f"resumed from step {event['step']:,}"
        elif type == "attempt":
            message = f"attempt {event['attempt']} of {self.config.name} begins"
        else:
            return
        self.output.say(message)
        self.broadcast({"type": "say", "message": message})

    def close_connections(self) -> None:
        self._close_door()
        outcome = self.state.outcome
        if outcome and not self.is_leaving:
            self.broadcast({"type": "end", "code": EXIT_CODES[outcome.state], "message": self._describe(outcome)})
        deadline = time.monotonic() + AGENT_EXIT_TIME
        for member in sorted(self.members.values(), key=lambda member: isinstance(member, Member)):
            member.close(deadline)

    def _describe(self, outcome: Outcome) -> str:
        return f"{self.config.name} {outcome.state}" + f": {outcome.message}" * bool(outcome.message)

    def conclude(self, outcome: Outcome) -> None:
        if outcome.state == "succeeded":
            self.record.finished_script = self.config.script_digest()
            self._save_record()
        super().conclude(outcome)
        self.output.say(self._describe(outcome))
