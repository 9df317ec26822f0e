"""Choosing for each host its ports, and an address that its peers can really reach."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from tflaunch.supervisor.connection import Connection
from tflaunch.supervisor.conversation import Steps

FULL_MESH = 8


@dataclass
class Network:
    addresses: dict[str, str]  # by host, for those that can be reached
    peers: list[str]  # every address from which a worker may connect
    problems: dict[str, str]


def _callers(names: list[str], index: int) -> list[str]:
    """In a large run, only those that TensorFlow's ring and its leader use, so that the work stays linear."""
    if len(names) <= FULL_MESH or index == 0:
        return [name for name in names if name != names[index]]
    return list(dict.fromkeys([names[0], names[index - 1], names[(index + 1) % len(names)]]))


def reserve(attempt: int, counts: Mapping[str, int], span: tuple[int, int] | None) -> Steps[dict[str, list[int]]]:
    replies = yield {
        name: {"type": "reserve", "attempt": attempt, "count": count, "range": span} for name, count in counts.items()
    }
    return {name: reply["ports"] for name, reply in replies.items() if reply["type"] == "ports"}


def survey(attempt: int, hosts: Mapping[str, Connection], reserved: Mapping[str, list[int]]) -> Steps[Network]:
    names, ports = list(hosts), {name: own[0] for name, own in reserved.items()}
    if len(names) == 1:
        return Network({names[0]: "127.0.0.1"}, [], {})
    tokens = {name: secrets.token_hex(8) for name in names}
    candidates = {
        name: [host.host.address] if host.host.address else host.facts["addresses"] for name, host in hosts.items()
    }
    yield {name: {"type": "listen", "attempt": attempt, "port": ports[name], "token": tokens[name]} for name in names}
    calls: dict[str, list[tuple[str, str]]] = {name: [] for name in names}
    for index, name in enumerate(names):
        for caller in _callers(names, index):
            calls[caller] += [(name, address) for address in candidates[name]]
    dials = {caller: [(address, ports[name], tokens[name]) for name, address in own] for caller, own in calls.items()}
    replies = yield {caller: {"type": "dial", "attempt": attempt, "targets": own} for caller, own in dials.items()}
    results = {caller: reply["results"] for caller, reply in replies.items() if reply["type"] == "dialed"}
    peers = {address for host in hosts.values() for address in host.facts["addresses"]}
    failed: dict[tuple[str, str], list[str]] = {}
    for caller, targets in calls.items():
        for target, seen_as in zip(targets, results[caller], strict=True):
            peers.add(seen_as) if seen_as else failed.setdefault(target, []).append(caller)
    network = Network({}, sorted(peers), {})
    for name in names:
        best = min(candidates[name], key=lambda address: len(failed.get((name, address), [])))
        if callers := failed.get((name, best)):
            network.problems[name] = (
                f"{callers[0]} cannot reach it at {best} port {ports[name]}. Open a range of ports between the hosts and "
                "give it as `ports` in the spec, or give the host's `address`"
            )
        else:
            network.addresses[name] = best
    return network
