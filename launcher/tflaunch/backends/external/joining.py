"""Where followers join: rank 0's own port, between attempts. Their connections stay up while TensorFlow has it."""

import hmac
import json
import os
import secrets
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from tflaunch import __version__
from tflaunch.agent import network
from tflaunch.backends.external import admission
from tflaunch.backends.external.cluster import Cluster
from tflaunch.config.run import RunConfig
from tflaunch.wire.channel import Channel, Poller, Sent, encode
from tflaunch.wire.peers import FromLeader, Identity, Welcome

GREETING_TIME = 5.0
LOOKUP_TIME = 1.5  # for a name to come to lead to a caller. A follower calls again.
MAX_GREETINGS = 256
MAX_ATTEMPT = 10**9


def identity(config: RunConfig, cluster: Cluster) -> Identity:
    return {"name": config.name, "cluster": cluster.jobs, "tflaunch version": __version__, "--raw": config.raw}


class PeerLink(Generic[Sent]):
    """A connection between the leader and a follower. Whoever owns it sets what it calls."""

    def __init__(self, poller: Poller, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = admission.plain(connection.getpeername()[0])
        self.heard_at = time.monotonic()
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_close: Callable[[], None] = lambda: None
        fd = connection.detach()
        self.channel: Channel[Sent] = Channel(poller, fd, os.dup(fd), self._hear, lambda: self.on_close())
        self.send = self.channel.send

    def _hear(self, message: object) -> None:
        self.heard_at = time.monotonic()
        self.on_message(message)

    def close(self) -> None:
        # Unread data would turn the close into a reset, which can overtake our last message.
        self.on_message, self.on_close = lambda message: None, lambda: None
        self.channel.drain()
        self.channel.close()


@dataclass(eq=False)
class _Caller:
    connection: socket.socket
    address: str
    since: float
    challenge: str = ""  # while its proof is awaited
    is_welcome: bool = False
    incoming: bytearray = field(default_factory=bytearray)
    outgoing: bytes = b""


class JoinListener:
    """Admits callers. One hears nothing of the run until it has proved the secret or, without one, its address."""

    def __init__(
        self,
        poller: Poller,
        cluster: Cluster,
        secret: str,
        welcome: Welcome,
        admit: Callable[[PeerLink[FromLeader], str, int], None],  # with its endpoint and its last attempt
        refuse: Callable[[str], None],
    ) -> None:
        self._poller, self._cluster, self._secret = poller, cluster, secret
        self._welcome, self._admit, self._refuse = welcome, admit, refuse
        self._longest = len(encode(welcome)) + 4096  # a hello repeats the welcome
        self._socket = network.listen(cluster.address(0)[1])
        self._addresses = admission.Addresses()
        self._hosts = {endpoint: cluster.address(rank)[0] for rank, endpoint in enumerate(cluster.endpoints)}
        self._absent: list[str] = []
        self._callers: list[_Caller] = []
        poller.watch(self._socket.fileno(), selectors.EVENT_READ, self._accept)

    def attend(self, absent: list[str]) -> None:
        """`absent` has the endpoints that may join."""
        self._absent = absent
        if not self._secret:
            self._addresses.refresh(self._hosts[endpoint] for endpoint in absent)
        known = {address for found in self._addresses.of.values() for address in found}
        for caller in list(self._callers):
            waited = time.monotonic() - caller.since
            if not caller.is_welcome and caller.address in known:
                self._greet(caller)
            elif not (caller.is_welcome or caller.challenge) and waited > LOOKUP_TIME:
                self._refuse(caller.address)
                self._drop(caller)
            elif waited > GREETING_TIME:
                self._drop(caller)
            elif caller.outgoing:
                self._send(caller)

    def _accept(self) -> None:
        if len(self._callers) >= MAX_GREETINGS:
            self._drop(min(self._callers, key=lambda caller: (caller.is_welcome, caller.since)))
        with suppress(OSError):
            connection, peer = self._socket.accept()
            connection.setblocking(False)
            self._callers.append(caller := _Caller(connection, admission.plain(peer[0]), time.monotonic()))
            self._poller.watch(connection.fileno(), selectors.EVENT_READ, partial(self._read, caller))
            if self._secret:
                caller.challenge = secrets.token_hex(16)
                self._send(caller, {"type": "challenge", "text": caller.challenge})

    def _greet(self, caller: _Caller) -> None:
        caller.is_welcome, caller.challenge = True, ""
        self._send(caller, self._welcome)

    def _send(self, caller: _Caller, message: FromLeader | None = None) -> None:
        caller.outgoing += encode(message) if message else b""
        with suppress(OSError):  # the reading side finds the end
            caller.outgoing = caller.outgoing[caller.connection.send(caller.outgoing) :]

    def _read(self, caller: _Caller) -> None:
        """One line and no more, since what follows a hello belongs to the `PeerLink`."""
        try:
            waiting = caller.connection.recv(self._longest, socket.MSG_PEEK)
            caller.incoming += caller.connection.recv(waiting.find(b"\n") + 1 or len(waiting))
            if not waiting or len(caller.incoming) > self._longest:
                self._drop(caller)
            elif caller.incoming.endswith(b"\n"):
                message, caller.incoming = json.loads(caller.incoming), bytearray()
                self._hear(caller, message)
        except BlockingIOError:
            pass
        except (OSError, ValueError, RecursionError):
            self._drop(caller)

    def _hear(self, caller: _Caller, message: object) -> None:
        match message:
            case {"type": "proof", "text": str(given)} if caller.challenge and given.isascii():
                if hmac.compare_digest(given, admission.proof(self._secret, caller.challenge)):
                    self._greet(caller)
                    return
                self._send(caller, {"type": "refused"})
            case {"type": "hello", "run": run, "endpoint": str(endpoint), "attempt": int(attempt)} if (
                caller.is_welcome
                and run == self._welcome["run"]
                and -1 <= attempt < MAX_ATTEMPT
                and self._may_be(caller, endpoint)
            ):
                self._poller.forget(caller.connection.fileno())
                self._absent = [other for other in self._absent if other != endpoint]
                self._admit(PeerLink(self._poller, caller.connection), endpoint, int(attempt))
        self._drop(caller)

    def _may_be(self, caller: _Caller, endpoint: str) -> bool:
        return endpoint in self._absent and (
            bool(self._secret) or caller.address in self._addresses.of.get(self._hosts[endpoint], [])
        )

    def _drop(self, caller: _Caller) -> None:
        self._callers.remove(caller)
        if caller.connection.fileno() >= 0:
            self._poller.forget(caller.connection.fileno())
        caller.connection.close()

    def close(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._socket.close()
        self._addresses.close()
        for caller in list(self._callers):
            self._drop(caller)
