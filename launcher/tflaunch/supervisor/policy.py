"""Every decision about a run, as a pure function from a state and an event to a state and actions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tflaunch import text
from tflaunch.protocol import Message, is_peer_error
from tflaunch.spec.placement import place
from tflaunch.supervisor import faults, hangs
from tflaunch.supervisor.state import Action, Connect, Disconnect, Fault, Launch, Outcome, Rank, Record, Send, State

JUDGING_TIME = 2.0  # for the culprit's own report to follow a victim's
ABANDONED_TIME = 2.0  # of waiting for a worker whose script has returned
STOP_GRACE = 30.0
EXIT_GRACE = 20.0  # for exit hooks that do nothing
CLEAR_TIME = 30.0
SILENCE = 10.0
CONNECT_TIME = 60.0
SAME_WAY = 3
MAX_BARREN = 5
MAX_BACKOFF = 30.0


def decide(state: State, event: Message, now: float) -> tuple[State, list[Action]]:
    if state.phase == "ended" or event.get("attempt", state.attempt) != state.attempt:
        return state, []
    turn = _Turn(state.copy(), now)
    getattr(turn, "on_" + event["type"])(event)
    return turn.state, turn.actions


class _Turn:
    """One decision, on a private copy of the state."""

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.actions: list[Action] = []

    @property
    def live(self) -> bool:
        return self.state.phase in ("running", "judging")

    # Time

    def on_begin(self, event: Message) -> None:
        for host in self.state.hosts:
            self.connect(host)

    def on_tick(self, event: Message) -> None:
        state = self.state
        self.check_hosts()
        if state.phase == "waiting":
            self.launch_if_ready()
        elif state.phase == "running":
            self.check_workers()
        elif state.phase == "judging" and self.now >= state.deadline:
            self.close_case()
        elif state.phase == "clearing" and self.now >= state.deadline:
            for host in sorted(state.uncleared):
                self.lose(host, "its workers did not end when killed")

    def check_hosts(self) -> None:
        for name, host in list(self.state.hosts.items()):
            if host.status == "up" and self.now - host.heard > SILENCE:
                self.lose(name, f"its agent was silent for {text.duration(SILENCE)}")
            elif host.status == "connecting" and self.now - host.since > CONNECT_TIME:
                self.lose(name, f"its agent did not answer in {text.duration(CONNECT_TIME)}")

    def check_workers(self) -> None:
        state = self.state
        if state.stop:
            if self.now >= state.stop_deadline:
                self.notice("the workers did not reach the end of a step in time, so the last checkpoint stands")
                self.clear()
        elif all(rank.done_at is not None for rank in state.ranks):
            if all(self.now - rank.active_at > EXIT_GRACE for rank in state.ranks if not rank.exited):
                self.notice("the script ended, but an exit hook or a thread blocked, so its workers were killed")
                self.end("succeeded")
        elif (leaver := self.first_done()) is not None and any(self.abandoned(rank, leaver) for rank in state.ranks):
            self.fail(faults.left_early(state, leaver))
        elif (index := hangs.find_hung(state, self.now)) is not None:
            state.hangs += 1
            self.ask_for_stack(faults.hung(state, index, self.now - state.progress_at))

    def first_done(self) -> int | None:
        done = [(rank.done_at, index) for index, rank in enumerate(self.state.ranks) if rank.done_at is not None]
        return min(done)[1] if done else None

    def abandoned(self, rank: Rank, leaver: int) -> bool:
        since_left = self.now - (self.state.ranks[leaver].done_at or 0.0)
        return rank.done_at is None and rank.waiting == "peers" and min(rank.waited, since_left) > ABANDONED_TIME

    # The user

    def on_stop(self, event: Message) -> None:
        state = self.state
        if state.phase == "running" and not event.get("force"):
            if state.stop != "user":
                self.notice("stopping at the next step, with a checkpoint", level="info")
            self.ask_to_stop("user")
        elif not state.outcome:
            self.end("stopped")

    def on_scale(self, event: Message) -> None:
        state = self.state
        state.workers = event["workers"]
        if state.phase == "running" and len(state.ranks) != state.workers and state.stop is None:
            self.notice(f"going from {len(state.ranks)} to {text.plural(event['workers'], 'worker')}", level="info")
            self.ask_to_stop("scale")

    def ask_to_stop(self, reason: Any) -> None:
        state = self.state
        if state.stop is None:
            state.stop_deadline = self.now + STOP_GRACE + 3 * state.longest_gap
            self.tell("stop")
        state.stop = reason

    # Hosts

    def connect(self, host: str) -> None:
        self.set_host(host, status="connecting", since=self.now)
        self.actions.append(Connect(host))

    def on_ready(self, event: Message) -> None:
        self.set_host(event["host"], status="up", since=self.now, heard=self.now, slots=event["slots"])
        if self.state.phase == "waiting":
            self.launch_if_ready()

    def on_unusable(self, event: Message) -> None:
        self.record_fault(Fault(None, event["host"], "startup", event["message"], event.get("detail", "")))
        self.end("failed", event["message"])

    def on_lost(self, event: Message) -> None:
        self.lose(event["host"], event["reason"])

    def lose(self, name: str, reason: str) -> None:
        state = self.state
        was_up = state.hosts[name].status == "up"
        self.set_host(name, status="down", since=self.now)
        self.actions.append(Disconnect(name))
        if state.phase == "clearing":
            self.on_cleared({"host": name})
        elif self.live and any(rank.host == name for rank in state.ranks):
            self.fail(faults.host_lost(state, name, reason))
        elif not was_up:
            state.barren += 1
            if state.barren > MAX_BARREN:
                self.on_unusable({"host": name, "message": f"{name} cannot be used: {reason}."})
        if not state.outcome:
            self.connect(name)

    def on_cleared(self, event: Message) -> None:
        state = self.state
        state.uncleared -= {event["host"]}
        if state.phase != "clearing" or state.uncleared:
            return
        if state.outcome:
            state.phase = "ended"
        else:
            state.phase, state.deadline = "waiting", self.now + self.backoff()
            self.launch_if_ready()

    # Workers

    def on_beat(self, event: Message) -> None:
        state = self.state
        self.set_host(event["host"], heard=self.now)
        for row in event["workers"]:
            if not self.live or row["attempt"] != state.attempt:
                continue
            old = state.ranks[row["rank"]]
            changes = {key: row[key] for key in ("step", "ticks", "phase", "waiting", "waited") if key in row}
            new = self.set_rank(row["rank"], active_at=self.now if row["active"] else old.active_at, **changes)
            if new.ticks != old.ticks:
                if old.phase in ("train", "callback"):
                    state.longest_gap = max(state.longest_gap, self.now - state.progress_at)
                state.progress_at = self.now

    def on_done(self, event: Message) -> None:
        state = self.state
        if not self.live or state.ranks[event["rank"]].done_at is not None:
            return
        self.set_rank(event["rank"], done_at=self.now, active_at=self.now)
        self.record("worker", rank=event["rank"], state="finished")
        if all(rank.done_at is not None for rank in state.ranks):
            self.tell("release")

    def on_stopped(self, event: Message) -> None:
        if not self.live:
            return
        if self.state.stop or event["signalled"] is None:
            self.clear()
        else:
            self.fail(faults.preempted(self.state, event["signalled"]))

    def on_error(self, event: Message) -> None:
        if self.live:
            self.accuse(faults.raised(self.state, event), victim=event["victim"])

    def on_exited(self, event: Message) -> None:
        state = self.state
        if not self.live:
            return
        rank = self.set_rank(event["rank"], exited=True)
        if rank.done_at is None and state.stop:
            self.clear()
        elif rank.done_at is not None or event["code"] == 0:
            self.on_done(event)
            if all(rank.exited and rank.done_at is not None for rank in state.ranks):
                self.end("succeeded")
        else:
            self.accuse(faults.exited(state, event), victim=event["code"] == 1 and is_peer_error(event.get("tail", "")))

    def on_frozen(self, event: Message) -> None:
        if self.live and self.state.ranks[event["rank"]].done_at is None:
            self.ask_for_stack(faults.frozen(self.state, event["rank"]))

    def on_stack(self, event: Message) -> None:
        suspect = self.state.suspect
        if self.state.phase == "judging" and suspect and suspect.rank == event["rank"]:
            self.fail(replace(suspect, detail=event["stack"]))

    # Naming the culprit

    def accuse(self, fault: Fault, *, victim: bool) -> None:
        state = self.state
        if not victim:
            self.fail(fault)
        elif state.phase == "running":
            state.phase, state.deadline, state.suspect = "judging", self.now + JUDGING_TIME, fault

    def ask_for_stack(self, fault: Fault) -> None:
        state = self.state
        state.phase, state.deadline, state.suspect = "judging", self.now + JUDGING_TIME, fault
        self.actions.append(Send(str(fault.host), {"type": "stack", "rank": fault.rank}))

    def close_case(self) -> None:
        """No better culprit than the suspect has come forward."""
        state = self.state
        assert state.suspect
        if any(self.now - state.hosts[rank.host].heard > JUDGING_TIME for rank in state.ranks):
            return  # a silent host may yet be the cause
        leaver = self.first_done()
        self.fail(state.suspect if leaver is None or state.suspect.kind == "hang" else faults.left_early(state, leaver))

    def fail(self, fault: Fault) -> None:
        state = self.state
        if all(rank.done_at is not None for rank in state.ranks):
            self.end("succeeded")
            return
        self.record_fault(fault)
        progressed = state.step > state.furthest_step
        state.furthest_step = max(state.furthest_step, state.step)
        state.barren = 1 if progressed else state.barren + 1
        same = not progressed and fault.signature is not None and fault.signature == state.signature
        state.signature, state.repeats = fault.signature, state.repeats + 1 if same else 1
        if state.stop == "user":
            self.end("stopped")
        elif not fault.retry:
            self.end("failed", "another attempt would end the same way")
        elif reason := self.reason_to_give_up():
            self.end("failed", reason)
        else:
            state.restarts += 1
            state.next_is_restart = True
            self.record("state", state="recovering")
            self.clear()

    def reason_to_give_up(self) -> str | None:
        state, budget = self.state, self.state.limits.max_restarts
        if budget is not None and state.restarts >= budget:
            return f"no restart is left (--max-restarts {budget})"
        if state.repeats >= SAME_WAY:
            return f"{SAME_WAY} attempts in a row failed the same way, without progress"
        if budget is None and state.barren > MAX_BARREN:
            return f"{MAX_BARREN} restarts in a row made no progress"
        return None

    def backoff(self) -> float:
        barren = self.state.barren if self.state.next_is_restart else 0
        return 0.0 if barren <= 1 else min(MAX_BACKOFF, 0.5 * 2 ** min(barren - 2, 10))

    # Attempts

    def launch_if_ready(self) -> None:
        state = self.state
        if self.now < state.deadline or any(host.status != "up" for host in state.hosts.values()):
            return
        slots = {name: host.slots for name, host in state.hosts.items()}
        state.workers = state.workers or sum(slots.values())
        hosts = tuple(place(slots, state.workers))
        state.attempt += 1
        state.phase, state.progress_at, state.suspect, state.stop = "running", self.now, None, None
        state.ranks = [Rank(host, active_at=self.now) for host in hosts]
        self.record("attempt", attempt=state.attempt, restart=state.next_is_restart, hosts=hosts)
        state.next_is_restart = False
        self.actions.append(Launch(state.attempt, hosts))

    def end(self, state: str, message: str = "") -> None:
        self.state.outcome = self.state.outcome or Outcome(state, message)
        if self.state.phase != "clearing":
            self.clear()

    def clear(self) -> None:
        state = self.state
        if state.stop == "user" and not state.outcome:
            state.outcome = Outcome("stopped")
        busy = [host for host in self.busy_hosts() if self.live]
        state.phase, state.deadline, state.uncleared = "clearing", self.now + CLEAR_TIME, frozenset(busy)
        self.actions += [Send(host, {"type": "clear", "attempt": state.attempt}) for host in busy]
        if not busy:
            self.on_cleared({"host": None})

    # Plumbing

    def busy_hosts(self) -> list[str]:
        hosts = dict.fromkeys(rank.host for rank in self.state.ranks)
        return [host for host in hosts if self.state.hosts[host].status == "up"]

    def tell(self, type: str) -> None:
        self.actions += [Send(host, {"type": "tell", "message": {"type": type}}) for host in self.busy_hosts()]

    def set_host(self, name: str, **changes: Any) -> None:
        self.state.hosts[name] = replace(self.state.hosts[name], **changes)

    def set_rank(self, index: int, **changes: Any) -> Rank:
        self.state.ranks[index] = replace(self.state.ranks[index], **changes)
        return self.state.ranks[index]

    def record(self, type: str, **fields: Any) -> None:
        self.actions.append(Record(type, fields))

    def record_fault(self, fault: Fault) -> None:
        fields = {key: getattr(fault, key) for key in ("rank", "host", "kind", "message", "detail")}
        self.record("failure", attempt=max(0, self.state.attempt), **fields)

    def notice(self, message: str, level: str = "warning") -> None:
        self.record("notice", message=message, level=level)
