"""Every rank but 0: it joins the leader, passes messages between that and its own agent, and joins the next leader."""

import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from tflaunch.backends.external import admission
from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.joining import PeerLink, identity
from tflaunch.backends.external.output import FIRST_REMINDER, REMINDER, Output
from tflaunch.backends.external.own_agent import OwnAgent
from tflaunch.clock import Clock
from tflaunch.config.run import JOIN_SECRET_VARIABLE
from tflaunch.errors import UsageError
from tflaunch.supervisor.connection import AGENT_EXIT_TIME, PING_INTERVAL, Context
from tflaunch.supervisor.loop import TICK
from tflaunch.supervisor.policy.hosts import SILENCE
from tflaunch.wire import peers

DIAL_TIME = 2.0
DIAL_PAUSE = 0.2


class FollowingRank:
    def __init__(self, context: Context, cluster: Cluster, output: Output, secret: str) -> None:
        self.context, self.cluster, self.output, self.secret = context, cluster, output, secret
        self.agent: OwnAgent | None = None
        self.link: PeerLink[peers.Challenge | peers.Hello | peers.FromFollower] | None = None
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
        clock = Clock()
        try:
            while self.exit_code is None:
                self.context.poller.poll(TICK if self.joined else TICK / 4)
                self.output.copy()
                if not clock.advance():  # after SIGSTOP, first read what has come meanwhile
                    self._attend(time.monotonic())
        finally:
            if self.link:
                self.link.close()
            if self.agent:
                self.agent.close(AGENT_EXIT_TIME)
            self._dialler.shutdown(wait=False)
        return self.exit_code

    @property
    def has_worker(self) -> bool:
        return bool(self.agent and self.agent.attempt is not None)

    def _attend(self, now: float) -> None:
        if self.agent and now - self._pinged_at > PING_INTERVAL:
            self._pinged_at = now
            self.agent.send({"type": "ping"})
        if self.link and now - self.link.heard_at > (SILENCE if self.joined else DIAL_TIME):
            self._hang_up()
        if self.signalled and not self.has_worker and not self.awaits_end:
            self.exit_code = 128 + self.signalled
        elif self.signalled and self.link and not self.has_asked:
            self.has_asked = True
            self.link.send({"type": "pause"})
        elif not self.link and not self.has_worker:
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
                    self.link = PeerLink(self.context.poller, connection)
            except (OSError, UnicodeError):
                return
            self.link.on_message, self.link.on_close = self._obey, self._hang_up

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
        assert self.link
        link, self.link = self.link, None
        link.close()
        if self.joined:
            self._remind_at = time.monotonic() + FIRST_REMINDER
        self.joined = self.awaits_end = False
        if self.agent and self.agent.attempt is not None:
            self.agent.send({"type": "clear", "attempt": self.agent.attempt})

    def _obey(self, order: peers.FromLeader) -> None:
        match order["type"]:
            case "welcome" if not self.joined:
                self._join(order)
            case "challenge" if not self.joined and self.secret and self.link:
                self.link.send({"type": "proof", "text": admission.proof(self.secret, str(order.get("text")))})
            case "challenge" | "refused" if not self.joined:
                raise self._mismatch(f"a {JOIN_SECRET_VARIABLE} that this worker does not")
            case "say" | "end" if self.joined:
                self.output.say(order["message"])
                self.exit_code = order.get("code", self.exit_code)
            case "launch" | "clear" | "tell" | "stack" | "stacks" | "ping" if self.joined and self.agent:
                if order["type"] == "launch":
                    self.last_attempt = order["attempt"]
                self.awaits_end |= order["type"] == "clear" and order["is_last"]
                self.agent.send(order)

    def _mismatch(self, what: str) -> UsageError:
        return UsageError(f"rank 0 at {self.cluster.endpoints[0]} has {what}. All workers of a run must have the same.")

    def _join(self, welcome: peers.Welcome) -> None:
        assert self.link
        config, run = self.context.config, identity(self.context.config, self.cluster)
        for key, ours in run.items():
            if (theirs := welcome["run"].get(key)) != ours:
                raise self._mismatch(f"the {key} {theirs}, and this worker {ours}")
        self.joined = True
        self.link.send({"type": "hello", "run": run, "endpoint": self.cluster.own, "attempt": self.last_attempt})
        # The fork server's interpreter takes its hash seed from the run's, so it cannot start before that is known.
        if self.agent and (self.agent.is_lost or config.training.seed != welcome["seed"]):
            self.agent.close()
            self.agent = None
        config.training.seed = welcome["seed"]
        self.agent = self.agent or OwnAgent(self.context, self.cluster, self.output, self._report)
        if self.agent.ready:
            self._report(self.agent.ready)

    def _report(self, message: peers.FromFollower) -> None:
        if message["type"] == "terminated":
            self.signalled = signal.SIGTERM
        elif message["type"] == "cleared" and self.signalled and not self.awaits_end:
            pass  # the leader would launch again at once. It takes the end of this connection for the same news.
        elif self.link and self.joined:
            if message["type"] == "ready":  # behind NAT, rank 0 does not know the address under which it reaches us
                message = {**message, "addresses": [*message["addresses"], self.link.address]}
            self.link.send(message)
