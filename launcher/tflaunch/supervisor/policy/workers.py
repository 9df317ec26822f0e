"""The policy's decisions about workers: when all are done, which one is to blame, and when to stop them."""

import signal
from dataclasses import replace

from tflaunch import text
from tflaunch.supervisor.policy import faults, hangs
from tflaunch.supervisor.policy.decision import JUDGING_TIME
from tflaunch.supervisor.policy.hosts import HostDecision
from tflaunch.supervisor.policy.state import Fault, Rank, Send
from tflaunch.wire.messages import WorkerExited, is_peer_error
from tflaunch.wire.reports import NOT_ALL_IN_LOOP, Again, BeatRow, Stopped, loops_alone

ABANDONED_TIME = 2.0  # of waiting for a worker whose script has returned
EXIT_GRACE = 20.0  # for an idle interpreter to shut down, after its threads and exit hooks
FROM_BEAT = ("step", "ticks", "phase", "waiting", "waited")
KILLS = (-signal.SIGKILL, -signal.SIGTERM)


class WorkerDecision(HostDecision):
    def on_tick(self) -> None:
        state = self.state
        self.check_hosts()
        if state.phase == "waiting":
            self.launch_if_ready()
        if state.phase == "waiting":
            self.give_up_on_hosts()
        elif state.phase == "running":
            self.check_workers()
        elif state.phase == "judging" and self.now >= state.deadline:
            self.blame_suspect()
        elif state.phase == "clearing" and self.now >= state.deadline:
            for host in sorted(state.uncleared):
                self.lose(host, "its workers did not end when killed")

    def check_workers(self) -> None:
        state = self.state
        if state.stop:
            if self.now >= state.stop_deadline:
                self.notice("the workers did not reach the end of a step in time, so the last checkpoint stands")
                self.clear()
        elif all(rank.done_at is not None for rank in state.ranks):
            if all(self.now - rank.active_at > EXIT_GRACE for rank in state.ranks if not rank.exited):
                self.notice("the script has ended, but Python did not shut down, so its workers were killed")
                self.end("succeeded")
        elif (leaver := self.first_done()) is not None and any(self.abandoned(rank, leaver) for rank in state.ranks):
            self.judge_leaver(leaver)
        elif any(state.hosts[host].remote and self.is_silent(host) for host in self.busy_hosts()):
            return  # nothing is known of the workers on a silent host
        elif (index := hangs.find_hung(state, self.now)) is not None:
            state.hangs += 1
            self.ask_for_stack(faults.hung(state, index, self.now - state.progress_at))
        else:
            self.grow_if_possible()

    def judge_leaver(self, leaver: int) -> None:
        """A script may leave a loop of its own to one rank."""
        if any(rank.waiting == "loop" for rank in self.state.ranks):
            key, plan, void_fit, message = loops_alone(NOT_ALL_IN_LOOP)
            self.on_again(Again(type="again", key=key, plan=plan, void_fit=void_fit, message=message))
        else:
            self.fail(faults.left_early(self.state, leaver))

    def is_silent(self, host: str) -> bool:
        return self.now - self.state.hosts[host].heard > JUDGING_TIME

    def first_done(self) -> int | None:
        done = [(rank.done_at, index) for index, rank in enumerate(self.state.ranks) if rank.done_at is not None]
        return min(done)[1] if done else None

    def abandoned(self, rank: Rank, leaver: int) -> bool:
        """A worker that has left may be unable to exit while a peer's request is open, so no error need ever come."""
        alone = min(rank.waited, self.now - (self.state.ranks[leaver].done_at or 0.0))
        if rank.done_at is not None or rank.waiting not in ("peers", "loop", "function"):
            return False
        if rank.waiting != "function":
            return alone > ABANDONED_TIME
        return min(alone, self.now - rank.active_at) > hangs.timeout(self.state)

    # The user

    def on_stop(self, *, force: bool) -> None:
        state = self.state
        if state.phase == "running" and not force:
            if state.stop != "user":
                self.notice("stopping at the next step, with a checkpoint", level="info")
            self.ask_to_stop("user")
        elif state.phase == "collecting" and force:
            self.finish()
        elif not state.outcome:
            self.end("stopped")

    def on_pause(self, host: str) -> None:
        if self.state.phase == "running" and self.state.stop is None:
            self.notice(f"{host} has been told to leave, so all stop at a checkpoint and wait", level="info")
            self.ask_to_stop("scale")

    def on_scale(self, workers: int) -> None:
        state = self.state
        state.workers = workers
        if state.phase == "running" and len(state.ranks) != state.workers and state.stop is None:
            self.notice(f"going from {len(state.ranks)} to {text.plural(workers, 'worker')}", level="info")
            self.ask_to_stop("scale")

    # Workers

    def on_beat(self, host: str, rows: list[BeatRow]) -> None:
        state = self.state
        self.set_host(host, heard=self.now, answered=self.now)
        for row in rows:
            if not self.live or row["attempt"] != state.attempt:
                continue
            old = state.ranks[row["rank"]]
            changes = {key: value for key, value in row.items() if key in FROM_BEAT}
            active_at = self.now if row["active"] else old.active_at
            new = self.set_rank(row["rank"], has_started=True, active_at=active_at, **changes)
            if new.ticks != old.ticks:
                if old.phase in ("train", "callback"):
                    state.longest_gap = max(state.longest_gap, self.now - state.progress_at)
                state.progress_at = self.now

    def on_done(self, index: int) -> None:
        state = self.state
        if state.ranks[index].done_at is not None:
            return
        self.set_rank(index, done_at=self.now, active_at=self.now)
        self.actions.append({"type": "worker", "rank": index, "state": "finished"})
        if all(rank.done_at is not None for rank in state.ranks):
            self.tell("release")

    def on_stopped(self, host: str, event: Stopped) -> None:
        state = self.state
        self.set_rank(event.get("rank", 0), stopped=True)
        if self.has_lost_a_host:
            return
        if state.stop:
            self.clear()
        elif event["signalled"] is None:  # an agent has lost its connection, which will show in a moment
            self.accuse(faults.host_lost(state, host, "its agent lost the supervisor"), victim=True)
        else:
            self.fail(faults.preempted(state, event["signalled"]))

    def on_again(self, request: Again) -> None:
        """The request is kept however the attempt ends, so that no later one resumes from steps that may be wrong."""
        state = self.state
        key, plan, message = str(request["key"]), dict(request["plan"]), str(request["message"])
        void_fit = None if request["void_fit"] is None else int(request["void_fit"])
        was_given, state.plans[key] = state.plans.get(key) == plan, plan
        self.actions.append(Again(type="again", key=key, plan=plan, void_fit=void_fit, message=message))
        if void_fit is not None:  # the same steps count as progress again
            state.furthest_step, state.ranks = 0, [replace(rank, step=0) for rank in state.ranks]
        if not self.live or self.has_lost_a_host:
            return
        if was_given and state.stop != "user":
            self.fail(faults.asked_in_vain(state, request))
        else:
            self.notice(message)
            self.clear()

    def on_exited(self, event: WorkerExited) -> None:
        state = self.state
        rank = self.set_rank(event["rank"], exited=True)
        if event["code"] in KILLS:  # Python may not have flushed the files that the script left open
            rank = self.set_rank(event["rank"], done_at=None)
        if rank.done_at is not None:
            if all(rank.exited and rank.done_at is not None for rank in state.ranks):
                self.end("succeeded")
        elif rank.stopped:
            return
        elif state.stop and not self.has_lost_a_host:
            self.clear()
        else:
            self.accuse(faults.exited(state, event), victim=event["code"] == 1 and is_peer_error(event.get("tail", "")))

    def on_frozen(self, index: int) -> None:
        if self.state.ranks[index].done_at is None and not self.has_lost_a_host:
            self.ask_for_stack(faults.frozen(self.state, index))

    def on_stack(self, index: int, stack: str) -> None:
        suspect = self.state.suspect
        if self.state.phase == "judging" and suspect and suspect.rank == index:
            self.fail(replace(suspect, detail=stack))

    # Naming the culprit

    @property
    def has_lost_a_host(self) -> bool:
        """Then whatever the workers do next is a consequence."""
        return self.state.phase == "judging" and bool(self.state.suspect and self.state.suspect.kind == "host_lost")

    def accuse(self, fault: Fault, *, victim: bool) -> None:
        state = self.state
        if not victim and not self.has_lost_a_host:
            self.fail(fault)
        elif state.phase == "running":
            self.judge(fault)

    def ask_for_stack(self, fault: Fault) -> None:
        assert fault.host and fault.rank is not None
        self.judge(fault)
        self.actions.append(Send(fault.host, {"type": "stack", "rank": fault.rank}))

    def blame_suspect(self) -> None:
        """Fail the attempt, as no better culprit than the suspect has come forward."""
        state = self.state
        assert state.suspect
        if state.suspect.kind == "host_lost":
            self.fail_for_outage() if self.is_outage() else self.fail(state.suspect)
            return
        if any(self.is_silent(rank.host) for rank in state.ranks):
            return  # a silent host may yet be the cause
        leaver = self.first_done()
        self.fail(state.suspect if leaver is None or state.suspect.kind == "hang" else faults.left_early(state, leaver))
