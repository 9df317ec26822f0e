"""The agent's one loop. When its pipe closes, or that from another machine goes silent, it ends its workers and exits."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tflaunch import fence
from tflaunch.agent import cleaning, network, outputs
from tflaunch.agent.pool import WorkerPool
from tflaunch.agent.preparation import HostSetup, Unusable, wait_for
from tflaunch.clock import Clock
from tflaunch.store import transfer
from tflaunch.store.mirror import Mirror
from tflaunch.wire.channel import Channel, Poller
from tflaunch.wire.messages import BEAT_INTERVAL, CleanReply, DialOrder, FetchOrder, FromAgent, Order

ORPHAN_GRACE = 3.0  # for a last checkpoint, once the supervisor has gone
SILENCE = 12.0
SILENCE_GRACE = 15.0
MAX_BACKLOG = 2**22


class Agent:
    host: HostSetup
    pool: WorkerPool
    mirror: Mirror

    def __init__(self) -> None:
        self.poller = Poller()
        self.supervisor = Channel[FromAgent | CleanReply](self.poller, os.dup(0), os.dup(1), self._hear, self._leave)
        self.outbox = transfer.Outbox(self.supervisor)
        self.jobs = ThreadPoolExecutor(4)
        self.tasks: list[Iterator[None]] = []  # each yields while it waits
        self.token_server: network.TokenServer | None = None
        self.configured = self.hung_up = self.terminated = False
        self.clock = Clock()
        self.heard_at = 0.0
        self.leave_at: float | None = None

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "hung_up", True))
        next_beat, sending = 0.0, False
        try:
            while self.leave_at is None or (self.clock.now < self.leave_at and self.configured and self.pool.alive()):
                hurried = self.tasks or (self.configured and self.pool.is_hurried)
                self.poller.poll(0 if sending else 0.02 if hurried else BEAT_INTERVAL / 2)
                self.clock.advance()
                now, is_patient = self.clock.now, self.configured and self.host.config["patient"]
                if self.hung_up or (now - self.heard_at > SILENCE and not is_patient):
                    self._leave(ORPHAN_GRACE if self.hung_up else SILENCE_GRACE)
                self._tell_of_sigterm()
                self.tasks = [task for task in list(self.tasks) if self._advance(task)]
                sending = self.outbox.pump()
                if self.configured:
                    self.pool.attend(now)
                    for log in self.pool.logs.values():
                        sending |= self.outbox.has_room and log.send_some()
                    if now >= next_beat:
                        next_beat, rows = now + BEAT_INTERVAL, self.pool.sample(now)
                        if self.supervisor.backlog < MAX_BACKLOG:
                            self.supervisor.send({"type": "beat", "workers": rows})
        finally:
            if self.configured:
                self.pool.shut_down()
                self.mirror.close()
                if self.host.copy:
                    self.host.copy.unlock()
                self.host.close_workspace()

    def _on_sigterm(self, *_: object) -> None:
        """A scheduler signals every process of a job, and then allows time for a checkpoint."""
        if self.configured:
            self.pool.note_asked()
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
                self.pool.tell({"type": "stop"})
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

    def _relay(self, message: FromAgent) -> None:
        self._tell_of_sigterm()  # ahead of what the same signal did to a worker
        if message["type"] == "cleared" and self.leave_at is not None:
            return  # the supervisor would launch here again. It takes the end of this connection for the same news.
        self.supervisor.send(message)
        if message["type"] == "checkpoint" and not self.host.shares_checkpoints:
            self.mirror.push()

    # Orders

    def _hear(self, order: Order) -> None:
        self.heard_at = self.clock.now
        if self.token_server and order["type"] in ("reserve", "launch", "tell", "stack", "clear"):
            self.token_server.close()
            self.token_server = None
        try:
            self._obey(order)
        except OSError as error:
            self._report(error)

    def _obey(self, order: Order) -> None:
        send = self.supervisor.send
        match order["type"]:
            case "configure":
                self.host = HostSetup(order, send, self.jobs)
                self.pool = WorkerPool(self.poller, self.clock, self.host, self._relay)
                self.mirror = Mirror(self.host.checkpoints, order["keep"], send, self.outbox.add, self._warn)
                self.configured = True
                self.tasks.append(self._prepare())
            case "file":
                assert self.host.copy
                self.host.copy.receive(order)
            case "shipped":
                self.host.has_files = True
            case "reserve":
                self.pool.reserve(order)
            case "listen":
                self.token_server = network.TokenServer(self.poller, order["port"], order["token"])
                send({"type": "listening", "attempt": order["attempt"]})
            case "dial":
                self.tasks.append(self._dial(order))
            case "flush":
                self.tasks.append(self._flush(lambda: send({"type": "flushed", "attempt": order["attempt"]})))
            case "launch":
                self.pool.launch(order)
            case "tell":
                self.pool.tell(order["message"])
            case "board":
                self.pool.pin_up(order)
            case "stack":
                self.pool.dump_stack(order["rank"])
            case "stacks":
                self.pool.show_stacks(order)
            case "clear":
                self.pool.clear(order["attempt"])
            case "collect":
                self.tasks.append(self._collect(order))
            case "fetch":
                pids = [worker.pid for worker in self.pool.alive() if worker.pid]
                self.outbox.add(outputs.fetch(self.host, order.get("have", {}), pids))
            case "clean":
                send(cleaning.clean(order))
            case "offer" | "want" | "blob" | "seal" | "taken":
                self.mirror.handle(order)
            case unknown if unknown != "ping":
                raise ValueError(f"unknown order: {unknown}")

    def _warn(self, text: str) -> None:
        self.supervisor.send({"type": "notice", "message": f"{self.host.name}: {text}"})

    def _prepare(self) -> Iterator[None]:
        self.supervisor.send((yield from self.host.prepare(self.pool.start_server)))
        if not (hasattr(os, "sched_setaffinity") and fence.SUPPORTED):
            self._warn("this system cannot pin workers to cores, or close TensorFlow's ports to other machines")

    def _dial(self, order: DialOrder) -> Iterator[None]:
        results = yield from wait_for(self.jobs.submit(network.dial, order["targets"]))
        self.supervisor.send({"type": "dialed", "attempt": order["attempt"], "results": results})

    def _collect(self, order: FetchOrder) -> Iterator[None]:
        if self.host.workspace:
            yield from wait_for(self.jobs.submit(self.host.close_workspace))
        yield from self._flush(lambda: self.outbox.add(outputs.collect(self.host, order.get("have", {}))))

    def _flush(self, then: Callable[[], None]) -> Iterator[None]:
        if not self.host.shares_checkpoints:
            self.mirror.push()
        while self.mirror.is_sending:
            yield
        then()


def main() -> None:
    Agent().run()
    os._exit(0)  # without waiting for a job that still dials or installs
