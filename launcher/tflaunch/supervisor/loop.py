"""The supervisor's one loop: inputs go to the policy, and its actions go to the hosts and the journal."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from tflaunch.clock import Clock
from tflaunch.errors import UsageError
from tflaunch.store import checkpoints, leases, ownership, replies, runs
from tflaunch.store.files import write_atomically
from tflaunch.supervisor import inquiries
from tflaunch.supervisor.connection import PING_INTERVAL, Context
from tflaunch.supervisor.policy import decide
from tflaunch.supervisor.policy.state import Action, HostAction, Input, Outcome, Send, State
from tflaunch.supervisor.recorder import Recorder
from tflaunch.wire.events import Inquiry, Worker
from tflaunch.wire.messages import News, RunOrder

TICK = 0.1
MALFORMED = ValueError, LookupError, TypeError, AttributeError

Inbox = deque[tuple[str, Input | News]]  # each with the host that it comes from or is about, or with ""


class Hosts(Protocol):
    """How a supervisor reaches its hosts. `AgentHosts` starts an agent on each, and `JoiningHosts` come by themselves."""

    inbox: Inbox  # which the supervisor empties in each round

    def act(self, action: HostAction, state: State) -> None:
        """Carry out an action of the policy without waiting. What comes of it goes to the inbox."""

    def broadcast(self, order: RunOrder) -> None:
        """Send an order to every host that is connected."""

    def attend(self, state: State, now: float) -> None:
        """Do whatever is due. Called once in each round."""

    def is_foreign(self, host: str) -> bool:
        """Whether another system started it. Then a malformed message loses the host, and is no bug of ours."""

    def close(self, outcome: Outcome | None) -> None:
        """End all connections. There is no outcome if the supervisor has crashed."""


def malformed(error: Exception) -> Input:
    return {"type": "lost", "reason": f"it sent a message that makes no sense ({type(error).__name__})"}


class Supervisor:
    """Takes a run from `state` to its end: `supervisor.conclude(supervisor.run())`."""

    def __init__(self, context: Context, recorder: Recorder, hosts: Hosts, state: State) -> None:
        self.context, self.recorder, self.hosts, self.state = context, recorder, hosts, state
        self.paths, self.config, self.summary = context.paths, context.config, recorder.journal.summary
        self.was_asked_to_stop = False
        checkpoints.sweep(context.checkpoints, checkpoints.OUTGOING)
        hosts.inbox.appendleft(("", {"type": "begin"}))

    def post(self, event: Input) -> None:
        self.hosts.inbox.append(("", event))

    def run(self) -> Outcome:
        with runs.no_remains(self.paths):
            try:
                self._loop()
            finally:
                self.hosts.close(self.state.outcome)
        assert self.state.outcome
        return self.state.outcome

    def conclude(self, outcome: Outcome) -> None:
        self.recorder.append({"type": "state", "state": outcome.state, "message": outcome.message})
        self.recorder.journal.close()

    def _loop(self) -> None:
        clock, inbox, next_tick, next_ping, sending = Clock(), self.hosts.inbox, 0.0, 0.0, False
        while self.state.phase != "ended":
            self.context.poller.poll(0 if inbox or sending else TICK)
            leases.confirm()
            if paused := clock.advance():
                inbox.appendleft(("", {"type": "woke", "seconds": paused}))
            if clock.now >= next_ping:
                next_ping = clock.now + PING_INTERVAL
                self.hosts.broadcast({"type": "ping"})
                self._keep_checkpoint_dir()
            if clock.now >= next_tick:
                next_tick = clock.now + TICK
                self._take_requests()
                self.post({"type": "tick"})
            while inbox:
                host, event = inbox.popleft()
                try:
                    self.state, actions = self._take(host, event, clock.now)
                except MALFORMED as error:
                    if not self.hosts.is_foreign(host):
                        raise
                    self.state, actions = self._take(host, malformed(error), clock.now)
                for action in actions:
                    self.recorder.append(action) if isinstance(action, dict) else self.hosts.act(action, self.state)
            self.hosts.attend(self.state, clock.now)
            sending = self.context.pump()

    def _take(self, host: str, event: Input | News, now: float) -> tuple[State, list[Action]]:
        """Journal what needs no decision, and hand the rest to the policy."""
        state = self.state
        match event["type"]:
            case (
                "epoch"
                | "checkpoint"
                | "resumed"
                | "first_step"
                | "file"
                | "tracker"
                | "search"
                | "sharing"
                | "shares"
                | "device"
                | "notice"
            ):
                self.recorder.append(event)
                return state, []
            case "dump":
                replies.send(self.paths, event["id"], event)
                return state, []
            case "collected":
                with suppress(OSError):
                    runs.collection_mark(self.paths, state.attempt).touch()
            case "started":
                if event.get("attempt", state.attempt) == state.attempt:
                    self.recorder.append(Worker(type="worker", rank=event["rank"], state="starting", pid=event["pid"]))
                return state, []
            case "beat" if state.phase in ("running", "judging"):
                for row in event["workers"]:
                    if row["attempt"] == state.attempt:
                        self.recorder.note_progress(row)
            case "tick":
                self.recorder.tick(now)
        return decide(state, event, now, host)

    def _keep_checkpoint_dir(self) -> None:
        """Claim it again: it can be deleted and claimed by another run while this one trains, or waits in a queue."""
        if (folder := self.config.checkpoint_dir) and os.path.isdir(folder) and not self.state.outcome:
            owner = ownership.Owner.here(self.config.run_id, self.paths.root)
            try:
                with suppress(OSError):
                    ownership.claim(Path(folder), owner, known_step=self.summary.checkpoint_step)
            except UsageError as error:
                self.post({"type": "abort", "message": str(error)})

    def _take_requests(self) -> None:
        if self.recorder.journal.is_deleted:
            self.post({"type": "abort", "message": runs.DELETED})
            self.post({"type": "stop", "force": True})  # a remote chief's files have nowhere to go
            return
        for request in runs.take_requests(self.paths):
            if request["type"] == "stacks" or request["type"] == "fetch":
                self._answer(request)
                continue
            if request["type"] == "stop" and request.get("force") and not self.config.is_searcher:
                for order in inquiries.stack_orders(None, self.state):
                    self.hosts.act(order, self.state)
            self.post(request)
            self.was_asked_to_stop |= request["type"] == "stop"
            # By these, a waiting `scale` learns that it has been overridden.
            if not self.config.external and request["type"] != "abort":
                self.recorder.append({"type": "request", "request": request})
            if request["type"] == "scale":  # a later `restart` keeps the new size
                self.config.workers = request["workers"]
                with suppress(OSError):  # the file's time says which run was last started
                    write_atomically(self.paths.config, self.config.to_json(), keep_time=True)

    def _answer(self, inquiry: Inquiry) -> None:
        for step in inquiries.answer(inquiry, self.state):
            if isinstance(step, Send):
                self.hosts.act(step, self.state)
            else:
                replies.send(self.paths, inquiry["id"], step)
