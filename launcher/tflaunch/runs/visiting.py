"""Connecting to hosts outside a run, with the very agents and transfers of one."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tflaunch.config.placement import Machine
from tflaunch.config.run import RunConfig
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor import reachability
from tflaunch.supervisor.connection import PING_INTERVAL, Connection, Context, Received, close_all
from tflaunch.supervisor.conversation import Conversation, Steps
from tflaunch.supervisor.policy.hosts import CONNECT_TIME
from tflaunch.transports import shipment
from tflaunch.wire.channel import Poller
from tflaunch.wire.messages import HostFault


class Visit:
    """Each host gets the project and runs `setup`. Call `prepare`, and `close` at the end."""

    def __init__(self, config: RunConfig, env: dict[str, str], folder: Path, say: Callable[[str], None]) -> None:
        paths = RunPaths(folder / "visit")
        paths.create()
        files = shipment.gather(config) if config.has_remote_hosts else None
        self.context, self.say = Context(Poller(), paths, config, env, 0, files, describe=True), say
        self.faults: dict[str, HostFault] = {}
        self._conversation: Conversation | None = None
        self._heard = {host.name: time.monotonic() for host in config.hosts}
        self.connections = {
            host.name: Connection(self.context, host, partial(self._receive, host.name)) for host in config.hosts
        }

    def prepare(self) -> dict[str, Connection]:
        """The hosts that have become ready. The others are in `faults`."""
        self._until(lambda: all(one.ready_at or name in self.faults for name, one in self.connections.items()))
        return {name: one for name, one in self.connections.items() if name not in self.faults}

    def survey(self, ready: dict[str, Connection]) -> reachability.Network | None:
        """None if a host has failed meanwhile."""
        found: list[reachability.Network] = []

        def steps() -> Steps[None]:
            ports = yield from reachability.reserve(0, dict.fromkeys(ready, 1), self.context.config.ports)
            found.append((yield from reachability.survey(0, ready, ports)))

        self._conversation = conversation = Conversation(steps(), self.connections, 0)
        self._until(lambda: conversation.is_over or bool(ready.keys() & self.faults.keys()))
        return found[0] if found else None

    def close(self) -> None:
        close_all(self.connections.values(), patience=3)

    def _receive(self, host: str, message: Received) -> None:
        self._heard[host] = time.monotonic()
        match message["type"]:
            case "lost" | "unusable":
                self.faults.setdefault(host, message)
            case "notice":
                self.say(message["message"])
            case "ports" | "listening" | "dialed" if self._conversation:
                self._conversation.hear(host, message)

    def _until(self, condition: Callable[[], bool]) -> None:
        pinged = 0.0
        while not condition():
            self.context.poller.poll(0 if self.context.pump() else 0.05)
            if (now := time.monotonic()) - pinged > PING_INTERVAL:
                pinged = now
                for name, connection in self.connections.items():
                    connection.send({"type": "ping"})
                    if now - self._heard[name] > CONNECT_TIME:
                        reason = "it does not answer. Check that its login shell starts"
                        self.faults.setdefault(name, {"type": "lost", "reason": reason})
            if self._conversation:
                self._conversation.advance()


@dataclass(frozen=True)
class Found:
    machine: Machine
    memory: int | None = None  # bytes available
    versions: dict[str, str | None] = field(default_factory=dict)


@dataclass
class Findings:
    hosts: dict[str, Found]  # those that can be used
    faults: dict[str, str] = field(default_factory=dict)  # why each of the others cannot
    network: reachability.Network | None = None


def look_at(config: RunConfig, env: dict[str, str], say: Callable[[str], None], *, survey: bool = False) -> Findings:
    with tempfile.TemporaryDirectory(prefix="tflaunch-") as folder:
        visit = Visit(replace(config, token="visit", checkpoint_dir=None), env, Path(folder), say)
        try:
            ready = visit.prepare()
            network = visit.survey(ready) if survey and ready else None
        finally:
            visit.close()
    hosts = {name: Found(one.machine, one.facts["memory"], one.versions) for name, one in ready.items()}
    faults = {name: fault["reason"] for name, fault in visit.faults.items()}
    return Findings({name: found for name, found in hosts.items() if name not in faults}, faults, network)
