"""One decision of the policy, on a private copy of the state: the parts that all kinds of input share."""

from collections import Counter
from dataclasses import replace
from typing import Any, Literal

from tflaunch import text
from tflaunch.config.placement import place
from tflaunch.supervisor.policy.state import Action, Connect, Fault, Launch, Outcome, Rank, Send, State
from tflaunch.wire import events

JUDGING_TIME = 2.0  # for the culprit's own report to follow a victim's
STOP_GRACE = 30.0
CLEAR_TIME = 30.0
HOST_WAIT = 10.0  # for a lost host to return, before the run goes on without it
SAME_WAY = 3
MAX_WITHOUT_PROGRESS = 5
MAX_BACKOFF = 30.0
STRIKES = 3
STRIKE_TIME = 600.0
FILES_LOST = "was lost before all its files had come back"


def arrange(state: State, without: str | None = None) -> list[str]:
    """The host of each rank, from those that are up. It may be fewer ranks than the run wants."""
    regular = {name: host.slots for name, host in state.hosts.items() if not host.spare}
    quotas = Counter(place(regular, state.workers or sum(regular.values())))
    up = [name for name, host in state.hosts.items() if host.status == "up" and name != without]
    counts = {name: quotas[name] for name in up if name in quotas}
    gaps = sorted((count for name, count in quotas.items() if name not in counts), reverse=True)
    for name in (name for name in up if name not in quotas):
        if missing := quotas.total() - sum(counts.values()):
            counts[name] = min(missing, max([state.hosts[name].slots, *gaps[:1]]))
            gaps = gaps[1:]
    # The chief stays, since it has the newest checkpoint and the script's files.
    chief = state.ranks[0].host if state.ranks else None
    return [name for name in sorted(counts, key=lambda name: name != chief) for _ in range(counts[name])]


class Decision:
    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.actions: list[Action] = []

    @property
    def live(self) -> bool:
        return self.state.phase in ("running", "judging")

    @property
    def wanted(self) -> int:
        return self.state.workers or sum(host.slots for host in self.state.hosts.values() if not host.spare)

    def is_enough(self, placed: list[str]) -> bool:
        return len(placed) >= min(self.wanted, self.state.limits.min_workers or self.wanted)

    # Failing

    def judge(self, suspect: Fault, seconds: float = JUDGING_TIME) -> None:
        self.state.phase, self.state.deadline, self.state.suspect = "judging", self.now + seconds, suspect

    def fail(self, fault: Fault, *, free: bool = False) -> None:
        """A free failure, which is no fault of the run's, uses up no restart."""
        state = self.state
        if all(rank.done_at is not None for rank in state.ranks):
            self.end("succeeded")
            return
        if fault.retry and self.take_excuse():
            said = "this machine was paused or asleep, so its hosts stopped their workers. They start again"
            self.notice(said, "info")
            self.clear()
            return
        self.record_fault(fault)
        progressed = state.step > state.furthest_step
        state.furthest_step = max(state.furthest_step, state.step)
        counts = not (free and state.limits.hosts_are_replaced)
        state.without_progress = 1 if progressed else state.without_progress + counts
        same = not progressed and fault.signature is not None and fault.signature == state.signature
        state.signature, state.repeats = fault.signature, state.repeats + 1 if same else 1
        sets_aside = fault.retry and fault.host is not None and self.strike(fault.host)
        if sets_aside:
            state.without_progress = state.repeats = 1
        if state.stop == "user":
            self.end("stopped")
        elif not fault.retry:
            self.end("failed", "another attempt would end the same way")
        elif reason := self.reason_to_give_up(free):
            self.end("failed", reason)
        else:
            state.restarts += not free
            state.next_is_restart = True
            self.actions.append({"type": "state", "state": "recovering"})
            self.clear()

    def take_excuse(self) -> bool:
        """Whether the supervisor's own pause explains what went wrong. One pause explains one thing."""
        is_excused, self.state.excused_until = self.now < self.state.excused_until, 0.0
        return is_excused

    def strike(self, name: str) -> bool:
        """Set aside a host that keeps failing while the others do not, if the run can go on without it."""
        state = self.state
        recent = [strike for strike in state.strikes if self.now - strike[1] < STRIKE_TIME]
        state.strikes = (*recent, (name, self.now))[-STRIKES:]
        if [host for host, _ in state.strikes] != [name] * STRIKES or not self.is_enough(arrange(state, without=name)):
            return False
        self.notice(f"{name} has failed {STRIKES} times in a row, so the run goes on without it")
        state.strikes = ()
        self.set_host(name, aside=True, reason="it kept failing")
        return True

    def reason_to_give_up(self, free: bool) -> str | None:
        state, budget = self.state, self.state.limits.max_restarts
        if budget is not None and state.restarts >= budget and not free:
            return f"no restart is left (--max-restarts {budget})"
        if state.repeats >= SAME_WAY:
            return f"{SAME_WAY} attempts in a row failed the same way, without progress"
        if (budget is None or free) and state.without_progress > MAX_WITHOUT_PROGRESS:
            return f"{MAX_WITHOUT_PROGRESS} restarts in a row made no progress"
        return None

    # Between attempts

    def ask_to_stop(self, reason: Literal["user", "scale"]) -> None:
        state = self.state
        asked, state.stop = state.stop is not None, reason
        if not any(rank.has_started for rank in state.ranks):
            self.clear()
        elif not asked:
            state.stop_deadline = self.now + STOP_GRACE + 3 * state.longest_gap
            self.tell("stop")

    def end(self, state: str, message: str = "") -> None:
        self.state.outcome = self.state.outcome or Outcome(state, message)
        if self.state.phase not in ("clearing", "collecting"):
            self.clear()

    def clear(self) -> None:
        state = self.state
        if state.stop == "user" and not state.outcome:
            state.outcome = Outcome("stopped")
        busy = self.busy_hosts() if self.live else []
        state.phase, state.deadline, state.uncleared = "clearing", self.now + CLEAR_TIME, frozenset(busy)
        self.actions += [Send(host, {"type": "clear", "attempt": state.attempt}) for host in busy]
        self.cleared(None)

    def cleared(self, host: str | None) -> None:
        state = self.state
        state.uncleared -= {host}
        if state.phase != "clearing" or state.uncleared:
            return
        if not state.outcome:
            without_progress = state.without_progress if state.next_is_restart else 0
            backoff = 0.0 if without_progress <= 1 else min(MAX_BACKOFF, 0.5 * 2 ** min(without_progress - 2, 10))
            state.phase, state.deadline, state.waiting_since = "waiting", self.now + backoff, self.now
            self.launch_if_ready()
        elif not (state.ranks and state.hosts[state.ranks[0].host].remote):
            self.finish()
        elif not self.collect():
            if state.outcome.state == "succeeded":
                self.notice(f"{state.ranks[0].host} {FILES_LOST}")
            self.finish()

    def collect(self) -> bool:
        """Ask for the files of a remote chief, if it can be reached."""
        chief = self.state.ranks[0].host
        if self.state.hosts[chief].status == "up":
            self.actions.append(Send(chief, {"type": "collect"}))
        elif self.take_excuse():
            self.connect(chief)
        else:
            return False
        self.state.phase = "collecting"
        return True

    def finish(self) -> None:
        state = self.state
        state.phase = "ended"
        lost = [name for name, host in state.hosts.items() if host.remote and host.has_worked and host.status != "up"]
        if state.outcome and state.outcome.state == "stopped" and lost:
            message = f"{', '.join(lost)} could not be reached. Workers that are cut off end by themselves within 30 s"
            state.outcome = Outcome("stopped", message)

    def launch_if_ready(self) -> None:
        state = self.state
        if self.now < state.deadline:
            return
        for name in [name for name, host in state.hosts.items() if host.aside and host.status == "up"]:
            self.set_host(name, status="aside")
        # A host that has just been lost may be back at once, and one that is still being set up will be there soon.
        patient = self.now - state.waiting_since < HOST_WAIT
        coming = [host for host in state.hosts.values() if host.status == "connecting" and not host.tries]
        lost = [host for host in state.hosts.values() if host.status != "up" and host.has_worked and host.in_use]
        if any(not host.spare and not host.aside for host in coming + (lost if patient else [])):
            return
        placed = arrange(state)
        if len(placed) < self.wanted and coming:
            return
        if self.is_enough(placed):
            self.launch(placed)

    def launch(self, placed: list[str]) -> None:
        state, used = self.state, set(placed)
        state.workers = self.wanted
        for name, host in state.hosts.items():
            if name in used and host.spare and not host.in_use:
                self.notice(f"taking the spare {name}", level="info")
            if host.in_use != (name in used):
                self.set_host(name, in_use=name in used, has_worked=True)
        if len(placed) < state.workers:
            self.notice(f"going on with {len(placed)} of {text.plural(state.workers, 'worker')}")
        state.attempt += 1
        state.phase, state.progress_at, state.suspect, state.stop = "running", self.now, None, None
        state.ranks = [Rank(host, active_at=self.now) for host in placed]
        begun = events.Attempt(type="attempt", attempt=state.attempt, restart=state.next_is_restart, hosts=placed)
        self.actions += [begun, Launch(state.attempt, tuple(placed))]
        state.next_is_restart = False

    # Changes and actions

    def connect(self, host: str) -> None:
        self.set_host(host, status="connecting", heard=self.now)
        self.actions.append(Connect(host))

    def busy_hosts(self) -> list[str]:
        return [name for name, host in self.state.hosts.items() if host.in_use and host.status == "up"]

    def tell(self, type: Literal["stop", "release"]) -> None:
        self.actions += [Send(host, {"type": "tell", "message": {"type": type}}) for host in self.busy_hosts()]

    def set_host(self, name: str, **changes: Any) -> None:
        self.state.hosts[name] = replace(self.state.hosts[name], **changes)

    def set_rank(self, index: int, **changes: Any) -> Rank:
        self.state.ranks[index] = replace(self.state.ranks[index], **changes)
        return self.state.ranks[index]

    def record_fault(self, fault: Fault) -> None:
        attempt = max(0, self.state.attempt)
        self.actions.append(events.failure(attempt, fault.rank, fault.host, fault.kind, fault.message, fault.detail))

    def notice(self, message: str, level: str = "warning") -> None:
        self.actions.append(events.notice(message, level))
