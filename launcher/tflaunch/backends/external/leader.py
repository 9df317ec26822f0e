"""Rank 0: the hosts of a supervisor whose other ranks come by themselves."""

import ipaddress
import signal
from functools import partial
from typing import Any

from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.joining import JoinListener, PeerLink, identity
from tflaunch.backends.external.output import FIRST_REMINDER, REMINDER, Output
from tflaunch.backends.external.own_agent import PORT_TIME, OwnAgent
from tflaunch.backends.external.record import GroupRecord
from tflaunch.config.run import JOIN_SECRET_VARIABLE
from tflaunch.store.summary import EXIT_CODES, Summary
from tflaunch.supervisor import launches
from tflaunch.supervisor.connection import AGENT_EXIT_TIME, Context, version_mismatch
from tflaunch.supervisor.loop import MALFORMED, Inbox, malformed
from tflaunch.supervisor.policy.state import Connect, Disconnect, HostAction, Launch, Outcome, Send, State
from tflaunch.wire import events, messages, peers

PROGRESS_INTERVAL = 1.0
MAX_REFUSALS_TOLD = 8
# What a rank may tell the supervisor. All else is passed over, so that no follower can give the policy's own inputs.
PASSED_ON = {"beat", "cleared", "lost", "unusable", "pause", "started", "done", "stopped", "error", "exited", "frozen"}
PASSED_ON |= {"stack", "again", "epoch", "checkpoint", "resumed", "file", "tracker", "sharing", "device", "notice"}
PASSED_ON |= {"first_step", "shares", "dump"}


class JoiningHosts:
    """See `supervisor.loop.Hosts`. A host is an endpoint of TF_CONFIG."""

    def __init__(
        self, context: Context, summary: Summary, cluster: Cluster, record: GroupRecord, output: Output, secret: str
    ) -> None:
        self.inbox = Inbox()
        self.signalled: int | None = None
        self._context, self._summary, self._cluster = context, summary, cluster
        self._record, self._output, self._secret = record, output, secret
        self._own: OwnAgent | None = None
        self._links: dict[str, PeerLink[peers.FromLeader]] = {}
        self._facts: dict[str, peers.PeerReady] = {}
        self._listener: JoinListener | None = None
        self._refused: set[str] = set()
        self._now, self._remind_at, self._progress_at = 0.0, FIRST_REMINDER, 0.0

    def on_signal(self, number: int, *_: object) -> None:
        self.inbox.append(("", {"type": "stop", "force": number == self.signalled == signal.SIGINT}))
        self.signalled = number

    def ends_the_run(self, state: str) -> bool:
        """False where only this rank 0 leaves, and the others wait for a new one."""
        return not (self.signalled and state == "stopped")

    def act(self, action: HostAction, state: State) -> None:
        match action:
            case Connect(self._cluster.own):
                self._own = OwnAgent(self._context, self._cluster, self._output, partial(self._receive, action.host))
            case Send(host, order):
                order = order.copy()
                order["is_last"] = bool(state.outcome and self.ends_the_run(state.outcome.state))
                if member := self._own if host == self._cluster.own else self._links.get(host):
                    member.send(order)
            case Disconnect(self._cluster.own) if self._own:
                self._facts.pop(action.host, None)
                self._own.close()
                self._own = None
            case Disconnect(host) if host in self._links:
                link, known = self._links.pop(host), state.hosts[host]
                if known.is_unusable:
                    link.send({"type": "end", "code": 1, "message": f"{host} cannot be used: {known.reason}."})
                link.close()
                self._facts.pop(host, None)
            case Launch(attempt):
                self._stop_listening()
                self._record.attempt = attempt
                self._record.save_if_possible(self._context.checkpoints)
                self.broadcast(self._plan(attempt))

    def _plan(self, attempt: int) -> peers.AttemptPlan:
        cluster, facts, summary = self._cluster, self._facts, self._summary
        gpus = [
            (facts[host]["gpu"], facts[host]["card"]) if host in facts else (None, None) for host in cluster.endpoints
        ]
        seats = [launches.Seat(cluster.address(rank)[0], *gpu) for rank, gpu in enumerate(gpus)]
        addresses = sorted({address for one in facts.values() for address in one["addresses"]})
        folder_ids = [facts[host]["folder_id"] if host in facts else "" for host in cluster.endpoints]
        plan = launches.plan(attempt, self._context, summary, summary.checkpoint_step, addresses, seats, folder_ids)
        record = self._record  # a replaced rank 0 has a new journal
        return {**plan, "trackers": record.trackers, "plans": record.plans, "void_fits": record.void_fits}

    def broadcast(self, order: messages.RunOrder | peers.AttemptPlan) -> None:
        for member in filter(None, (self._own, *self._links.values())):
            member.send(order)

    def attend(self, state: State, now: float) -> None:
        self._now = now
        self._output.copy()
        absent = [endpoint for endpoint in self._cluster.endpoints[1:] if endpoint not in self._links]
        if self._listener:
            self._listener.attend(absent)
        if absent and state.phase == "waiting":
            self._listen(now - state.waiting_since)
            if now > self._remind_at:
                self._remind_at = now + REMINDER
                self._output.say(f"waiting for {', '.join(absent[:4])}" + " and more" * (len(absent) > 4))
        else:
            self._remind_at = now + FIRST_REMINDER

    def is_foreign(self, host: str) -> bool:
        return host in self._cluster.endpoints[1:]

    def close(self, outcome: Outcome | None) -> None:
        self._stop_listening()
        for link in self._links.values():
            if outcome and self.ends_the_run(outcome.state):
                link.send({"type": "end", "code": EXIT_CODES[outcome.state], "message": self.describe(outcome)})
            link.close()
        if self._own:
            self._own.close(AGENT_EXIT_TIME)

    def describe(self, outcome: Outcome) -> str:
        return f"{self._context.config.name} {outcome.state}" + f": {outcome.message}" * bool(outcome.message)

    # Joining

    def _listen(self, waited: float) -> None:
        config, cluster = self._context.config, self._cluster
        welcome: peers.Welcome = {"type": "welcome", "run": identity(config, cluster), "seed": config.training.seed}
        try:
            self._listener = self._listener or JoinListener(
                self._context.poller, cluster, self._secret, welcome, self._let_in, self._on_refusal
            )
        except OSError as error:
            if waited > PORT_TIME:
                reason = f"cannot listen on {cluster.own}: {error.strerror}"
                self.inbox.append(("", {"type": "abort", "message": reason}))

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def _on_refusal(self, address: str) -> None:
        if address not in self._refused and len(self._refused) < MAX_REFUSALS_TOLD:
            self._refused.add(address)
            self._output.say(
                f"turned away {address}, as no missing worker's host in TF_CONFIG has that address yet. "
                f"Workers behind NAT or a proxy need {JOIN_SECRET_VARIABLE}"
            )

    def _let_in(self, link: PeerLink[peers.FromLeader], host: str, attempt: int) -> None:
        if attempt >= 0 > self._record.attempt:
            said = "the other workers have trained before, but this rank 0 has no checkpoints, so training starts over"
            self.inbox.append(("", {"type": "notice", "message": f"{said}. Keep them on a shared --checkpoint-dir"}))
        if attempt > max(self._record.attempt, self._context.launch - 1):
            self._context.launch = attempt + 1
            self.inbox.append(("", {"type": "skip", "past": attempt}))
        link.on_message = partial(self._check, host, self._cluster.endpoints.index(host))
        link.on_close = partial(self._receive, host, {"type": "lost", "reason": "its `tflaunch worker` has ended"})
        self._links[host] = link

    def _check(self, host: str, rank: int, decoded: Any) -> None:
        """Take a follower's message. It speaks only for its own rank, and its addresses will pass the port filter."""
        try:
            if decoded["type"] == "ready":
                given = [str(ipaddress.ip_address(str(one))) for one in decoded["addresses"]]
                addresses = [*given, self._links[host].address]
                gpu = {key: str(decoded.get(key) or "") or None for key in ("gpu", "card")}
                told = {"versions": dict(decoded["versions"]), "folder_id": str(decoded.get("folder_id", ""))}
                decoded = {"type": "ready", "addresses": addresses, **gpu, **told}
            rows = decoded["workers"] if decoded["type"] == "beat" else [decoded]
            if any(row.get("rank", rank) != rank for row in rows):
                raise ValueError("another's rank")
            self._receive(host, decoded)
        except MALFORMED as error:
            self.inbox.append((host, malformed(error)))

    def _receive(self, host: str, message: peers.FromFollower) -> None:
        if message["type"] == "ready":
            self._facts[host] = message
            self._admit(host)
        elif message["type"] == "terminated":
            self.on_signal(signal.SIGTERM)
        elif message["type"] in PASSED_ON:
            self.inbox.append((host, message))

    def _admit(self, host: str) -> None:
        own, facts = self._cluster.own, self._facts
        for other in [] if own not in facts else list(facts) if host == own else [host]:
            if reason := version_mismatch(facts[other]["versions"], own, facts[own]["versions"]):
                self.inbox.append((other, {"type": "unusable", "reason": reason}))
            else:
                self.inbox.append((other, {"type": "admitted", "slots": 1}))

    # The journal

    def tell(self, event: events.Event) -> None:
        """Print an event of the journal, and have every rank say those that matter to the user."""
        message = None
        match event["type"]:
            case "tracker":
                self._record.trackers[event["name"]] = event["id"]
                self._record.save_if_possible(self._context.checkpoints)
            case "again":
                self._record.plans[event["key"]] = event["plan"]
                if event["void_fit"] is not None:
                    self._record.void_fits = sorted({*self._record.void_fits, event["void_fit"]})
                self._record.save_if_possible(self._context.checkpoints)
            case "state" if not self.ends_the_run(event["state"]):
                event = {**event, "state": "recovering", "message": ""}
            case "progress":
                is_last = event.get("step") == event.get("total_steps", 0)
                if self._now - self._progress_at < PROGRESS_INTERVAL and not is_last:
                    return
                self._progress_at = self._now
            case "notice":
                message = "warning: " * (event.get("level") != "info") + event["message"]
            case "failure":
                message = event["message"]
            case "resumed":
                message = f"resumed from step {event['step']:,}"
            case "attempt":
                message = f"attempt {event['attempt']} of {self._context.config.name} begins"
        self._output.event(event)
        if message is not None:
            self._output.say(message)
            for link in self._links.values():
                link.send({"type": "say", "message": message})
