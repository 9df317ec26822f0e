"""The agent's one loop. When its pipe closes, or that from another machine goes silent, it ends its workers and exits."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tflaunch import fence
from tflaunch.agent import cleaning, courier, network
from tflaunch.agent.crew import Crew
from tflaunch.agent.preparation import Host, Unusable, wait_for
from tflaunch.clock import Clock
from tflaunch.store import mirror, transfer
from tflaunch.wire.channel import Channel, Poller
from tflaunch.wire.protocol import BEAT_INTERVAL, Message

ORPHAN_GRACE = 3.0  # for a last checkpoint, once the supervisor has gone
SILENCE = 12.0
SILENCE_GRACE = 15.0
MAX_BACKLOG = 2**22
_CREW_ORDERS = ("reserve", "launch", "tell", "stack", "clear")


class Agent:
    host: Host
    crew: Crew
    mirror: mirror.Mirror

    def __init__(self) -> None:
        self.poller = Poller()
        self.supervisor = Channel(self.poller, os.dup(0), os.dup(1), self._on_order, self._leave)
        self.outbox = transfer.Outbox(self.supervisor)
        self.jobs = ThreadPoolExecutor(4)
        self.tasks: list[Iterator[None]] = []  # each yields while it waits
        self.beacon: network.Beacon | None = None
        self.configured = self.hung_up = self.terminated = False
        self.clock = Clock()
        self.heard_at = 0.0
        self.leave_at: float | None = None

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "hung_up", True))
        next_beat, sending = 0.0, False
        try:
            while self.leave_at is None or (self.clock.now < self.leave_at and self.configured and self.crew.alive()):
                hurried = self.tasks or (self.configured and self.crew.is_hurried)
                self.poller.poll(0 if sending else 0.02 if hurried else BEAT_INTERVAL / 2)
                self.clock.advance()
                now, is_patient = self.clock.now, self.configured and self.host.config["patient"]
                if self.hung_up or (now - self.heard_at > SILENCE and not is_patient):
                    self._leave(ORPHAN_GRACE if self.hung_up else SILENCE_GRACE)
                self._tell_of_sigterm()
                self.tasks = [task for task in list(self.tasks) if self._advance(task)]
                sending = self.outbox.pump()
                if self.configured:
                    self.crew.attend(now)
                    for log in self.crew.logs.values():
                        sending |= self.outbox.has_room and log.send_some()
                    if now >= next_beat:
                        next_beat, rows = now + BEAT_INTERVAL, self.crew.sample(now)
                        if self.supervisor.backlog < MAX_BACKLOG:
                            self.supervisor.send({"type": "beat", "workers": rows})
        finally:
            if self.configured:
                self.crew.shut_down()
                self.mirror.close()
                if self.host.copy:
                    self.host.copy.end_turn()

    def _on_sigterm(self, *_: object) -> None:
        """A scheduler signals every process of a job, and then allows time for a checkpoint."""
        if self.configured:
            self.crew.note_asked()
        if self.configured and self.host.config.get("scheduled"):
            self.terminated = True
        else:
            self.leave_at = 0.0

    def _tell_of_sigterm(self) -> None:
        if self.terminated:
            self.terminated = False
            self.supervisor.send({"type": "terminated"})

    def _leave(self, grace: float = ORPHAN_GRACE) -> None:
        if self.leave_at is None:
            self.leave_at = self.clock.now + grace
            if self.configured:
                self.crew.on_tell({"message": {"type": "stop"}})
                if grace == SILENCE_GRACE:  # stderr leads to the supervisor too
                    with suppress(OSError), open(self.host.paths.agent_log(self.host.name), "a") as log:
                        print(time.ctime(), "the supervisor is silent, so the workers are asked to stop", file=log)

    def _advance(self, task: Iterator[None]) -> bool:
        try:
            next(task)
            return True
        except StopIteration:
            pass
        except (Unusable, OSError) as error:
            self._report(error)
        return False

    def _report(self, error: Unusable | OSError) -> None:
        if isinstance(error, OSError):
            error = Unusable("disk", f"{error.filename}: {error.strerror}" if error.filename else str(error))
        self.supervisor.send(error.message)

    def _relay(self, message: Message) -> None:
        self._tell_of_sigterm()  # ahead of what the same signal did to a worker
        if message["type"] == "cleared" and self.leave_at is not None:
            return  # the supervisor would launch here again. It takes the end of this connection for the same news.
        self.supervisor.send(message)
        if message["type"] == "checkpoint" and not self.host.shares_checkpoints:
            self.mirror.push()

    # Orders

    def _on_order(self, message: Message) -> None:
        self.heard_at, type = self.clock.now, message["type"]
        try:
            if type in mirror.MESSAGES:
                self.mirror.handle(message)
            elif type in _CREW_ORDERS:
                self._close_beacon()
                getattr(self.crew, "on_" + type)(message)
            elif type != "ping":
                getattr(self, "_on_" + type)(message)
        except OSError as error:
            self._report(error)

    def _on_configure(self, message: Message) -> None:
        def warn(text: str) -> None:
            self.supervisor.send({"type": "notice", "message": f"{message['host']}: {text}"})

        def prepare() -> Iterator[None]:
            self.supervisor.send((yield from self.host.prepare(self.crew.new_starter)))
            if not (hasattr(os, "sched_setaffinity") and fence.SUPPORTED):
                warn("this system cannot pin workers to cores, or close TensorFlow's ports to other machines")

        self.host = Host(message, self.supervisor.send, self.jobs)
        self.crew = Crew(self.poller, self.clock, self.host, self._relay)
        self.mirror = mirror.Mirror(self.host.checkpoints, message["keep"], self.supervisor.send, self.outbox, warn)
        self.configured = True
        self.tasks.append(prepare())

    def _on_file(self, message: Message) -> None:
        assert self.host.copy
        self.host.copy.receive(message)

    def _on_shipped(self, message: Message) -> None:
        self.host.has_files = True

    def _on_listen(self, message: Message) -> None:
        self.beacon = network.Beacon(self.poller, message["port"], message["token"])
        self.supervisor.send({"type": "listening", "attempt": message["attempt"]})

    def _close_beacon(self) -> None:
        if self.beacon:
            self.beacon.close()
        self.beacon = None

    def _on_dial(self, message: Message) -> None:
        def dial() -> Iterator[None]:
            results = yield from wait_for(self.jobs.submit(network.dial, message["targets"]))
            self.supervisor.send({"type": "dialed", "attempt": message["attempt"], "results": results})

        self.tasks.append(dial())

    def _flush(self) -> Iterator[None]:
        if not self.host.shares_checkpoints:
            self.mirror.push()
        while self.mirror.is_sending:
            yield

    def _on_flush(self, message: Message) -> None:
        def flush() -> Iterator[None]:
            yield from self._flush()
            self.supervisor.send({"type": "flushed", "attempt": message["attempt"]})

        self.tasks.append(flush())

    def _on_collect(self, message: Message) -> None:
        def collect() -> Iterator[None]:
            yield from self._flush()
            self.outbox.add(courier.outputs(self.host))

        self.tasks.append(collect())

    def _on_clean(self, message: Message) -> None:
        self.supervisor.send(cleaning.clean(message))


def main() -> None:
    Agent().run()
    os._exit(0)  # without waiting for a job that still dials or installs
