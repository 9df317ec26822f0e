"""The checks. They use the very agents, transfers and workers of a run."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tflaunch import text
from tflaunch.config import placement
from tflaunch.config.config import RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import cleaning, spawn
from tflaunch.store import runs, schedulers
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor import reachability
from tflaunch.supervisor.connection import Connection, Context, version_mismatch
from tflaunch.supervisor.host_policy import CONNECT_TIME
from tflaunch.supervisor.launcher import Conversation, Steps
from tflaunch.transports import shipment
from tflaunch.wire.channel import Poller
from tflaunch.wire.protocol import REPLIES, Message

LOW_MEMORY = 2**30  # bytes for each worker
LOW_DISK = 2**30
CLOCK_SKEW = 5.0


@dataclass
class Check:
    host: str
    check: str
    status: str  # ok, warning or failed
    detail: str
    fix: str = ""


def _failed(host: str, check: str, reason: str) -> Check:
    cause, _, fix = reason.partition(". ")
    return Check(host, check, "failed", cause, fix or "Mend that, and run doctor again")


class _Visit:
    """Connections to all hosts, outside a run."""

    def __init__(self, context: Context, say: Callable[[str], None]) -> None:
        self.context, self.say = context, say
        self.faults: dict[str, Message] = {}
        self.conversation: Conversation | None = None
        self.heard = {host.name: time.monotonic() for host in context.config.hosts}
        self.connections = {
            host.name: Connection(context, host, partial(self._receive, host.name)) for host in context.config.hosts
        }

    def _receive(self, host: str, message: Message) -> None:
        self.heard[host] = time.monotonic()
        if message["type"] in ("lost", "unusable"):
            self.faults.setdefault(host, message)
        elif message["type"] == "notice":
            self.say(message["message"])
        elif message["type"] in REPLIES and self.conversation:
            self.conversation.hear(host, message)

    def until(self, condition: Callable[[], bool]) -> None:
        pinged = 0.0
        while not condition():
            self.context.poller.poll(0 if self.context.pump() else 0.05)
            if (now := time.monotonic()) - pinged > 1:
                pinged = now
                for name, connection in self.connections.items():
                    connection.send({"type": "ping"})
                    if now - self.heard[name] > CONNECT_TIME:
                        self.faults.setdefault(
                            name, {"reason": "it does not answer. Check that its login shell starts"}
                        )
            if self.conversation:
                self.conversation.advance()

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
        for connection in self.connections.values():
            connection.link.wait(time.monotonic() + 3 * connection.has_answered)


def examine(config: RunConfig, env: dict[str, str], folder: Path, say: Callable[[str], None]) -> list[Check]:
    if config.scheduler:  # its machines cannot be visited without a job
        try:
            return [Check(config.scheduler, "submit", "ok", schedulers.named(config.scheduler).check(config, env))]
        except UsageError as error:
            return [_failed(config.scheduler, "submit", " ".join(str(error).splitlines()))]
    config = replace(config, name="doctor", token=folder.name[-8:], checkpoint_dir=None, max_restarts=0)
    paths = RunPaths(folder / "visit")
    paths.create()
    context = Context(
        Poller(), paths, config, env, 0, shipment.gather(config) if config.has_remote_hosts else None, describe=True
    )
    visit = _Visit(context, say)
    try:
        visit.until(lambda: all(one.facts or name in visit.faults for name, one in visit.connections.items()))
        ready = {name: one for name, one in visit.connections.items() if name not in visit.faults}
        checks = [check for name in visit.connections for check in _check_host(visit, name, ready)]
        checks += _check_peers(visit, ready)
    finally:
        visit.close()
    spares = {host.name for host in config.hosts if host.spare}
    checks = [
        replace(check, status="warning") if check.host in spares and check.status == "failed" else check
        for check in checks
    ]
    used = [config]
    if all(check.status != "failed" for check in checks):
        hosts = [host for host in config.hosts if not host.spare]
        paths = spawn.start(replace(config, hosts=hosts, hang_timeout=3.0), env, folder)
        used.append(RunConfig.from_json(paths.config.read_bytes()))
        checks.append(_check_all_reduce(paths))
    for one in used:
        cleaning.clean([host for host in one.hosts if host.name in ready], one.remote, only=one.run_id)
    return checks


def _check_host(visit: _Visit, name: str, ready: dict[str, Connection]) -> Iterator[Check]:
    connection, fault = visit.connections[name], visit.faults.get(name)
    failed = fault and fault.get("check", "login")
    if not connection.host.is_local:
        if failed == "login" and fault and "your key" not in fault["reason"]:
            yield _failed(name, "login", fault["reason"])
            return
        for check, detail in (("host key", "known"), ("login", "works without a prompt")):
            if failed == check:
                break
            yield Check(name, check, "ok", detail)
    if fault:
        yield _failed(name, str(failed), fault["reason"])
        return
    facts, versions = connection.facts, connection.facts["versions"]
    yield Check(name, "python", "ok", f"{versions['Python']} at {facts['python']}")
    first, reference = next(iter(ready.items()))
    mismatch = version_mismatch(connection.facts, first, reference.facts)
    yield (
        _failed(name, "versions", mismatch)
        if mismatch
        else Check(name, "versions", "ok", "TensorFlow {TensorFlow}, Keras {Keras}".format(**versions))
    )
    gpus, present = placement.usable_gpus(connection.host, connection.machine), connection.machine.gpus
    if connection.host.gpus and max(connection.host.gpus) >= len(present):
        yield Check(
            name,
            "gpus",
            "warning",
            f"the spec names GPUs {', '.join(gpus)}, and it has {len(present)}",
            "Correct `gpus` in the spec",
        )
    else:
        yield Check(
            name,
            "gpus",
            "ok",
            f"{text.plural(len(gpus), 'GPU') if gpus else 'no GPU'}, {text.plural(connection.machine.cores, 'core')}",
        )
    workers, skew = placement.slots(connection.host, connection.machine), facts["clock"] - facts["received"]
    for check, is_fine, detail, fix in (
        (
            "memory",
            (facts["memory"] or 2**62) >= LOW_MEMORY * workers,
            f"{text.size(facts['memory'])} available" if facts["memory"] else "not known",
            "Free some, or run fewer workers there",
        ),
        (
            "disk",
            facts["disk"] >= LOW_DISK,
            f"{text.size(facts['disk'])} free",
            "Run `tflaunch clean`, or set `workdir` to a larger disk",
        ),
        (
            "clock",
            abs(skew) <= CLOCK_SKEW,
            f"{skew:+.1f} s from this machine's",
            "Turn on time synchronisation, so that logs line up",
        ),
    ):
        yield Check(name, check, "ok" if is_fine else "warning", detail, "" if is_fine else fix)


def _check_peers(visit: _Visit, ready: dict[str, Connection]) -> list[Check]:
    checks: list[Check] = []

    def steps() -> Steps:
        replies = yield {name: {"type": "reserve", "count": 1, "range": visit.context.config.ports} for name in ready}
        network = yield from reachability.survey(ready, {name: reply["ports"][0] for name, reply in replies.items()})
        checks.extend(
            Check(name, "peers", "ok", f"reach it at {address}") for name, address in network.addresses.items()
        )
        checks.extend(_failed(name, "peers", reason) for name, reason in network.problems.items())

    if len(ready) > 1:
        visit.conversation = conversation = Conversation(steps(), visit.connections, 0)
        visit.until(lambda: conversation.is_over or bool(ready.keys() & visit.faults.keys()))
        checks += [_failed(name, "peers", visit.faults[name]["reason"]) for name in ready.keys() & visit.faults.keys()]
    return checks


def _check_all_reduce(paths: RunPaths) -> Check:
    summary = runs.wait_or_stop(paths)
    log = paths.worker_log(0, 0)
    found = re.search("^RESULT (.*)$", log.read_text(errors="replace"), re.MULTILINE) if log.exists() else None
    if summary.state != "succeeded" or not found:
        cause = summary.failures[-1].message if summary.failures else summary.message
        return Check(
            "all",
            "all-reduce",
            "failed",
            cause,
            "Check that TensorFlow runs on that host, and that no firewall lies between",
        )
    result, workers = json.loads(found[1]), text.plural(len(summary.workers), "worker")
    speed = (
        f": {result['latency'] * 1000:.1f} ms, {text.size(result['bandwidth'])}/s"
        if "latency" in result
        else ", so none is needed"
    )
    return Check("all", "all-reduce", "ok", f"{workers} on {result['device']}{speed}")
