"""Every rank but 0: it joins the leader, passes messages between that and its own agent, and joins the next leader."""

from __future__ import annotations

import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from tflaunch.backends.external import admission
from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.door import Line, identity
from tflaunch.backends.external.member import Member
from tflaunch.backends.external.output import FIRST_REMINDER, REMINDER, Output
from tflaunch.clock import STALL
from tflaunch.config.config import JOIN_SECRET_VARIABLE
from tflaunch.errors import UsageError
from tflaunch.supervisor.connection import Context
from tflaunch.supervisor.host_policy import SILENCE
from tflaunch.supervisor.loop import AGENT_EXIT_TIME, PING_INTERVAL, TICK
from tflaunch.wire.protocol import Message

DIAL_TIME = 2.0
DIAL_PAUSE = 0.2


class Follower:
    def __init__(self, context: Context, cluster: Cluster, output: Output, secret: str = "") -> None:
        self.context, self.cluster, self.output = context, cluster, output
        self.secret = secret
        self.member: Member | None = None
        self.line: Line | None = None
        self.joined = False
        self.last_attempt = -1
        self.signalled: int | None = None
        self.has_asked = self.awaits_end = False
        self.exit_code: int | None = None
        self._dialler = ThreadPoolExecutor(1)  # a name can take long to resolve, and the agent must hear from us
        self._dialling: Future[socket.socket] | None = None
        self._dialled_at = self._pinged_at = 0.0
        self._calls = 0
        self._remind_at = time.monotonic() + FIRST_REMINDER

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: setattr(self, "signalled", number))
        try:
            while self.exit_code is None:
                before = time.monotonic()
                self.context.poller.poll(TICK if self.joined else TICK / 4)
                self.output.copy()
                if time.monotonic() - before < STALL:  # after SIGSTOP, first read what has come meanwhile
                    self._attend(time.monotonic())
        finally:
            if self.line:
                self.line.close()
            if self.member:
                self.member.close(time.monotonic() + AGENT_EXIT_TIME)
            self._dialler.shutdown(wait=False)
        return self.exit_code

    @property
    def has_worker(self) -> bool:
        return bool(self.member and self.member.attempt is not None)

    def _attend(self, now: float) -> None:
        if self.member and now - self._pinged_at > PING_INTERVAL:
            self._pinged_at = now
            self.member.send({"type": "ping"})
        if self.line and now - self.line.heard_at > (SILENCE if self.joined else DIAL_TIME):
            self._hang_up()
        if self.signalled and not self.has_worker and not self.awaits_end:
            self.exit_code = 128 + self.signalled
        elif self.signalled and self.line and not self.has_asked:
            self.has_asked = True
            self.line.send({"type": "pause"})
        elif not self.line and not self.has_worker:
            self._dial(now)

    def _dial(self, now: float) -> None:
        if now > self._remind_at:
            self._remind_at = now + REMINDER
            self.output.say(f"waiting for rank 0 at {self.cluster.endpoints[0]}")
        if not self._dialling and now - self._dialled_at > DIAL_PAUSE:
            self._dialled_at = now
            self._dialling = self._dialler.submit(self._call)
        if self._dialling and self._dialling.done():
            dialled, self._dialling = self._dialling, None
            try:
                with dialled.result() as connection:
                    self.line = Line(self.context.poller, connection)
            except (OSError, UnicodeError):
                return
            self.line.on_message, self.line.on_close = self._obey, self._hang_up

    def _call(self) -> socket.socket:
        """Rank 0 knows a worker by its address in TF_CONFIG, which need not be the one that the route would choose.
        Nor need it lead to rank 0, so the calls take turns.
        """
        self._calls += 1
        if self._calls % 2 and not self.secret:
            with suppress(OSError):
                own = self.cluster.address(self.cluster.rank)[0]
                return socket.create_connection(self.cluster.address(0), DIAL_TIME, (own, 0))
        return socket.create_connection(self.cluster.address(0), DIAL_TIME)

    def _hang_up(self) -> None:
        assert self.line
        line, self.line = self.line, None
        line.close()
        if self.joined:
            self._remind_at = time.monotonic() + FIRST_REMINDER
        self.joined = self.awaits_end = False
        if self.member and self.has_worker:
            self.member.send({"type": "clear", "attempt": self.member.attempt})

    def _obey(self, order: Message) -> None:
        type = order["type"]
        if not self.joined:
            if type == "welcome":
                self._join(order)
            elif type == "challenge" and self.secret and self.line:
                self.line.send({"type": "proof", "text": admission.proof(self.secret, str(order.get("text")))})
            elif type in ("challenge", "refused"):
                raise UsageError(
                    f"rank 0 at {self.cluster.endpoints[0]} has a {JOIN_SECRET_VARIABLE} that this worker does not. "
                    "All workers of a run must have the same."
                )
        elif type in ("say", "end"):
            self.output.say(order["message"])
            self.exit_code = order.get("code", self.exit_code)
        elif self.member:
            if type == "launch":
                self.last_attempt = order["attempt"]
            self.awaits_end |= type == "clear" and order["is_last"]
            self.member.send(order)

    def _join(self, welcome: Message) -> None:
        assert self.line
        config, run = self.context.config, identity(self.context.config, self.cluster)
        for key, ours in run.items():
            if (theirs := welcome["run"].get(key)) != ours:
                raise UsageError(
                    f"rank 0 at {self.cluster.endpoints[0]} has the {key} {theirs}, and this worker {ours}. "
                    "All workers of a run must have the same."
                )
        self.joined = True
        self.line.send({"type": "hello", "run": run, "endpoint": self.cluster.own, "attempt": self.last_attempt})
        # The fork server's interpreter takes its hash seed from the run's, so it cannot start before that is known.
        if self.member and (self.member.is_lost or config.training.seed != welcome["seed"]):
            self.member.close()
            self.member = None
        config.training.seed = welcome["seed"]
        self.member = self.member or Member(self.context, self.cluster, self.output, self._report)
        if self.member.ready:
            self._report(self.member.ready)

    def _report(self, message: Message) -> None:
        type = message["type"]
        if type == "terminated":
            self.signalled = signal.SIGTERM
        elif type == "cleared" and self.signalled and not self.awaits_end:
            pass  # the leader would launch again at once. It takes the end of this connection for the same news.
        elif self.line and self.joined:
            if type == "ready":  # behind NAT, rank 0 does not know the address under which it reaches us
                message = {**message, "addresses": [*message["addresses"], self.line.address]}
            self.line.send(message)
