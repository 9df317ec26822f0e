"""The steps between the policy's decision to launch and the workers' start: ports, addresses and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from dataclasses import replace

from tflaunch.config import placement
from tflaunch.store import checkpoints
from tflaunch.store.summary import Summary
from tflaunch.supervisor import launches, reachability
from tflaunch.supervisor.connection import Connection, Context
from tflaunch.wire.protocol import Message, WorkerSettings

Steps = Generator[dict[str, Message], dict[str, Message], None]


class Conversation:
    """Drives steps that each send orders to some hosts and wait for all replies. No orders means "ask me again"."""

    def __init__(self, steps: Steps, hosts: Mapping[str, Connection], attempt: int) -> None:
        self._steps, self._hosts, self._attempt = steps, hosts, attempt
        self._awaited: set[str] = set()
        self._replies: dict[str, Message] | None = None
        self.is_over = False

    def advance(self) -> None:
        if self._awaited or self.is_over:
            return
        try:
            orders = next(self._steps) if self._replies is None else self._steps.send(self._replies)
        except StopIteration:
            self.is_over = True
            return
        self._awaited, self._replies = set(orders), {}
        for name, order in orders.items():
            self._hosts[name].send({**order, "attempt": self._attempt})

    def hear(self, host: str, reply: Message) -> None:
        if host in self._awaited and self._replies is not None:
            self._awaited.remove(host)
            self._replies[host] = reply

    def forget(self, host: str) -> None:
        """If the steps cannot do without the host, the policy ends the attempt before they go on."""
        self._awaited.discard(host)


class Launcher:
    def __init__(self, context: Context, connections: dict[str, Connection], emit: Callable[[Message], None]) -> None:
        self._context, self._connections, self._emit = context, connections, emit
        self._networks: dict[tuple[Connection, ...], reachability.Network] = {}
        self._chief: Connection | None = None

    def steps(self, attempt: int, placed: tuple[str, ...], summary: Summary) -> Steps:
        config, known_step = self._context.config, summary.checkpoint_step
        hosts = {name: self._connections[name] for name in placed}
        seats: dict[str, list[launches.Seat]] = {name: [] for name in hosts}
        for seat in launches.seat(config, placed, {name: host.machine for name, host in hosts.items()}):
            seats[seat.host.name].append(seat)
        replies = yield {
            name: {"type": "reserve", "count": len(own), "range": config.ports} for name, own in seats.items()
        }
        ports = {name: reply["ports"] for name, reply in replies.items()}
        key = tuple(hosts.values())
        network = self._networks.get(key) or (
            yield from reachability.survey(hosts, {name: own[0] for name, own in ports.items()})
        )
        for name, reason in network.problems.items():
            self._emit({"type": "unusable", "host": name, "reason": reason, "attempt": attempt})
            return
        self._networks = {key: network}
        yield from self._hand_over(hosts[placed[0]])
        if config.has_remote_hosts and known_step is not None:
            known_step = self._copied_step(known_step)
        endpoints = [placement.endpoint(network.addresses[name], port) for name in hosts for port in ports[name]]
        nccl = launches.can_use_nccl([seat for own in seats.values() for seat in own])
        common = WorkerSettings(
            "",
            "",
            self._context.launch,
            known_step,
            network.peers,
            list(self._context.env),
            nccl=nccl,
            history=(len(summary.failures), summary.elapsed),
            trackers=summary.trackers,
            training=config.training,
        )
        for name, host in hosts.items():
            settings = replace(common, run_dir=host.facts["run_dir"], checkpoint_dir=host.facts["checkpoint_dir"])
            host.send(launches.launch_message(attempt, seats[name], endpoints, settings, config.raw))

    def _hand_over(self, chief: Connection) -> Steps:
        """A new chief needs the newest checkpoints that any host has."""
        if chief is self._chief:
            return
        others = {name: host for name, host in self._connections.items() if host.facts and host.needs_copies}
        if others and self._context.launch + (self._chief is not None) > 0:
            yield {name: {"type": "flush"} for name in others}
            if chief.needs_copies:
                chief.mirror.push()
                while chief.mirror.is_sending:
                    yield {}
        self._chief = chief

    def _copied_step(self, known_step: int) -> int | None:
        """The journal also knows of checkpoints that were lost with their host."""
        if checkpoints.scan(self._context.checkpoints):
            return known_step
        message = "no checkpoint had been copied from the chief's host yet. If that host is lost, training starts over"
        self._emit({"type": "notice", "message": message, "level": "warning"})
        return None
