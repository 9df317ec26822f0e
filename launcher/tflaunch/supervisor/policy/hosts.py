"""The policy's decisions about hosts: when one is lost, how long to wait for it, and when to take it back."""

from tflaunch import text
from tflaunch.supervisor.policy import faults
from tflaunch.supervisor.policy.decision import FILES_LOST, HOST_WAIT, JUDGING_TIME, Decision, arrange
from tflaunch.supervisor.policy.state import Disconnect, Fault

SILENCE = 10.0  # an agent waits a little longer, so that the supervisor is the one to decide
LONG_PAUSE = SILENCE - 2.0  # the last ping may have gone out a while before it
EXCUSE_TIME = 20.0  # an agent that has given up lets its workers run for up to 15 s more
CONNECT_TIME = 30.0
MAX_RETRY_PAUSE = 8.0
TOGETHER = 0.5  # connections that break within this time broke for one reason
GIVE_UP = 60.0
GIVE_UP_IN_OUTAGE = 3600.0


class HostDecision(Decision):
    def on_woke(self, seconds: float) -> None:
        """Excuse what a long pause causes: this machine's agent waits for us, but others give up on a silent supervisor."""
        state = self.state
        has_others = state.limits.hosts_are_replaced or any(host.remote for host in state.hosts.values())
        if has_others and seconds > LONG_PAUSE:
            state.excused_until = self.now + EXCUSE_TIME

    def check_hosts(self) -> None:
        for name, host in list(self.state.hosts.items()):
            silent, is_wanted = self.now - host.heard, not host.aside and not self.state.outcome
            if host.status == "up" and silent > SILENCE:
                self.lose(name, f"it has not answered for {text.duration(SILENCE)}, so it is down or cut off")
            elif host.status == "connecting" and silent > CONNECT_TIME:
                self.lose(name, f"its agent did not start in {text.duration(CONNECT_TIME)}")
            elif host.status == "down" and is_wanted and silent >= min(MAX_RETRY_PAUSE, host.tries - 1):
                self.connect(name)

    def on_admitted(self, name: str, slots: int) -> None:
        state = self.state
        if state.hosts[name].remote and state.hosts[name].tries:
            self.notice(f"{name} is back", level="info")
        if state.phase == "waiting" and self.is_outage():
            state.waiting_since = self.now  # the others get their time to return from now on
        self.set_host(name, status="up", heard=self.now, slots=slots, tries=0, reason="")
        if state.phase == "waiting":
            self.launch_if_ready()
        elif state.phase == "collecting" and name == state.ranks[0].host:
            self.collect()

    def on_unusable(self, name: str, reason: str, detail: str) -> None:
        """Another try cannot help. At the start that is a mistake to mend, and later the run may do without the host."""
        state = self.state
        host, message = state.hosts[name], f"{name} cannot be used: {reason}."
        fault = Fault(None, name, "startup", message, detail)
        self.set_host(name, aside=True, is_unusable=True, reason=reason)
        has_trained = state.furthest_step > 0 or state.step > 0 or state.next_is_restart
        if not host.spare and not (has_trained and self.is_enough(arrange(state, without=name))):
            self.record_fault(fault)
            self.drop(name)
            self.end("failed", message)
            return
        self.notice(message)
        was_live = self.live and host.in_use and host.status == "up"
        self.drop(name)
        if was_live:
            self.fail(Fault(None, None, "startup", message))

    def drop(self, name: str) -> None:
        host = self.state.hosts[name]
        self.set_host(name, status="down", heard=self.now, tries=host.tries + 1)
        self.actions.append(Disconnect(name))
        if self.state.phase == "collecting" and name == self.state.ranks[0].host and not self.collect():
            self.notice(f"{name} {FILES_LOST}")
            self.finish()
        self.cleared(name)

    def lose(self, name: str, reason: str) -> None:
        state, host = self.state, self.state.hosts[name]
        self.set_host(name, reason=reason)
        self.drop(name)
        if host.status == "up" and host.in_use and self.live:
            fault = faults.host_lost(state, name, reason)
            if not host.remote:
                self.fail(fault, free=state.limits.hosts_are_replaced)
            else:
                self.judge(fault, TOGETHER)
        elif host.remote and host.tries <= 1 and not state.outcome and (host.tries or not host.has_worked):
            self.notice(f"cannot reach {name}: {reason}")

    def is_outage(self) -> bool:
        """When all hosts go at once, it is this machine that has slept or lost its network."""
        remote = [host for host in self.state.hosts.values() if host.remote and not host.aside]
        has_local = any(not host.remote for host in self.state.hosts.values())
        gone = all(host.status != "up" or self.now - host.heard > JUDGING_TIME for host in remote)
        return bool(remote) and gone and (len(remote) > 1 or not has_local)

    def fail_for_outage(self) -> None:
        for name in [name for name, host in self.state.hosts.items() if host.remote and host.status == "up"]:
            self.drop(name)
        message = "all hosts were lost at once, so this machine has probably slept or lost its network."
        self.fail(Fault(None, None, "host_lost", message), free=True)

    def give_up_on_hosts(self) -> None:
        state = self.state
        absent = {name: host for name, host in state.hosts.items() if host.status != "up"}
        # One that answers is being set up, however long that takes.
        coming = (host for host in absent.values() if host.status == "connecting")
        if any(not host.tries or self.now - host.answered < 1 for host in coming):
            return
        if not absent or self.is_enough(arrange(state)) or state.limits.hosts_are_replaced:
            return
        pardoned = [name for name, host in absent.items() if host.aside and not host.is_unusable]
        if pardoned:
            if self.now - state.waiting_since >= HOST_WAIT:
                for name in pardoned:
                    self.notice(f"the run cannot go on without {name}, so it gets another chance")
                    status = absent[name].status
                    self.set_host(name, aside=False, status="up" if status == "aside" else status)
            return
        has_worked = any(host.has_worked for host in state.hosts.values())
        patience = 0.0 if not has_worked else GIVE_UP_IN_OUTAGE if self.is_outage() else GIVE_UP
        if self.now - state.waiting_since >= patience or all(host.aside for host in absent.values()):
            name, host = min(absent.items(), key=lambda item: item[1].spare)
            message = f"{name} cannot be used: {host.reason}."
            if has_worked:
                message += " A spare host, or --min-workers, lets a run go on without one."
            else:
                self.record_fault(Fault(None, name, "startup", message))
            self.end("failed", message)

    def grow_if_possible(self) -> None:
        state = self.state
        # Outside training nothing would be gained, and a final export would be done twice.
        may_grow = len(state.ranks) < self.wanted and state.ranks[0].phase == "train"
        if may_grow and (size := len(arrange(state))) > len(state.ranks):
            self.notice(f"growing to {size} workers", level="info")
            self.ask_to_stop("scale")
