"""The checks. They use the very agents, transfers and workers of a run."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tflaunch import text
from tflaunch.backends import registry
from tflaunch.config import placement
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import cleaning, following, starting
from tflaunch.runs.visiting import Visit
from tflaunch.store import stored
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary, Worker
from tflaunch.supervisor.connection import Connection, version_mismatch
from tflaunch.supervisor.policy import faults
from tflaunch.wire.reports import GPU_UNUSABLE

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


def _measured(host: str, check: str, is_fine: bool, detail: str, fix: str) -> Check:
    return Check(host, check, "ok", detail) if is_fine else Check(host, check, "warning", detail, fix)


def examine(config: RunConfig, env: dict[str, str], folder: Path, say: Callable[[str], None]) -> list[Check]:
    if backend := registry.named(name := config.scheduler or ""):  # its machines cannot be visited without a job
        try:
            return [Check(name, "submit", "ok", backend.check(config, env))]
        except UsageError as error:
            return [_failed(name, "submit", " ".join(str(error).splitlines()))]
    config = replace(config, name="doctor", token=folder.name[-8:], checkpoint_dir=None, max_restarts=0, raw=False)
    visit = Visit(config, env, folder, say)
    try:
        ready = visit.prepare()
        checks = [check for name in visit.connections for check in _check_host(visit, name, ready)]
        checks += _check_peers(visit, ready)
    finally:
        visit.close()
    spares = {host.name for host in config.hosts if host.spare}
    for check in checks:
        if check.host in spares and check.status == "failed":
            check.status = "warning"
    used, summary = [config], Summary()
    if all(check.status != "failed" for check in checks):
        hosts = [host for host in config.hosts if not host.spare]
        paths = starting.start(replace(config, hosts=hosts, hang_timeout=3.0), env, folder)
        used.append(stored.config(paths))
        summary = following.wait_or_stop(paths)
        checks += _check_all_reduce(paths, summary)
    with_gpus = [name for name, one in ready.items() if placement.usable_gpus(one.host, one.machine)]
    checks = [_tried(one, summary) if one.check == "gpus" and one.host in with_gpus else one for one in checks]
    for one in used:
        cleaning.clean([host for host in one.hosts if host.name in ready], one.remote, only=one.run_id)
    return checks


def _check_host(visit: Visit, name: str, ready: dict[str, Connection]) -> Iterator[Check]:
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
    if mismatch := version_mismatch(versions, first, reference.versions):
        yield _failed(name, "versions", mismatch)
    else:
        yield Check(name, "versions", "ok", "TensorFlow {TensorFlow}, Keras {Keras}".format(**versions))
    host, machine = connection.host, connection.machine
    gpus, cores = placement.usable_gpus(host, machine), text.plural(machine.cores, "core")
    yield Check(name, "gpus", "ok", f"{text.plural(len(gpus), 'GPU') if gpus else 'no GPU'}, {cores}")
    memory, disk, skew = facts["memory"], facts["disk"], facts["clock"] - (connection.ready_at or 0.0)
    is_enough = not memory or memory >= LOW_MEMORY * placement.slots(host, machine)
    detail = f"{text.size(memory)} available" if memory else "not known"
    yield _measured(name, "memory", is_enough, detail, "Free some, or run fewer workers there")
    fix = "Run `tflaunch clean`, or set `workdir` to a larger disk"
    yield _measured(name, "disk", disk >= LOW_DISK, f"{text.size(disk)} free", fix)
    fix = "Turn on time synchronisation, so that logs line up"
    yield _measured(name, "clock", abs(skew) <= CLOCK_SKEW, f"{skew:+.1f} s from this machine's", fix)


def _check_peers(visit: Visit, ready: dict[str, Connection]) -> list[Check]:
    checks: list[Check] = []
    if len(ready) > 1:
        if network := visit.survey(ready):
            checks += [Check(name, "peers", "ok", f"reach it at {at}") for name, at in network.addresses.items()]
            checks += [_failed(name, "peers", reason) for name, reason in network.problems.items()]
        checks += [_failed(name, "peers", visit.faults[name]["reason"]) for name in ready.keys() & visit.faults.keys()]
    return checks


def _tried(counted: Check, summary: Summary) -> Check:
    """A host's GPUs are fine only once TensorFlow has started on one."""
    for failure in summary.failures:
        if failure.host == counted.host and (at := failure.message.find(GPU_UNUSABLE)) >= 0:
            return _failed(counted.host, "gpus", failure.message[at:].rstrip("."))
    if not (workers := [one for one in summary.workers if one.host == counted.host and one.device == "GPU"]):
        fix = "Run doctor again when a worker can start there"
        return replace(counted, status="warning", detail=f"{counted.detail}, but none was tried", fix=fix)
    return replace(counted, detail="; ".join([counted.detail, *dict.fromkeys(map(_gpu_of, workers))]))


def _gpu_of(worker: Worker) -> str:
    figures = [] if worker.gpu_use is None else [f"{worker.gpu_use}% busy"]
    figures += [] if worker.gpu_memory is None else [f"{text.size(worker.gpu_memory)} in use"]
    return ", ".join([f"GPU {worker.gpu} is {worker.gpu_model or 'usable'}", *figures])


def _check_all_reduce(paths: RunPaths, summary: Summary) -> Iterator[Check]:
    log = paths.worker_log(summary.attempt, 0)
    found = re.search("^RESULT (.*)$", log.read_text(errors="replace"), re.MULTILINE) if log.exists() else None
    if summary.state != "succeeded" or not found:
        cause = summary.failures[-1].message if summary.failures else summary.message
        fix = "Check that TensorFlow runs on that host, and that no firewall lies between"
        if meaning := faults.meaning_in(cause):
            cause, fix = cause.replace(f". {meaning}", ""), meaning.rstrip(".")
        if GPU_UNUSABLE in cause:
            cause, fix = "a worker cannot use its GPU", "Mend the failed `gpus` check"
        yield Check("all", "all-reduce", "failed", cause, fix)
        return
    result, workers = json.loads(found[1]), text.plural(len(summary.workers), "worker")
    kinds, speed = " and ".join(sorted({str(one.device) for one in summary.workers})), ", so none is needed"
    if "latency" in result:
        way = "NCCL" if summary.workers[0].transport == "nccl" else "the ring"
        speed = f" over {way}: {result['latency'] * 1000:.1f} ms, {text.size(result['bandwidth'])}/s"
    yield Check("all", "all-reduce", "ok", f"{workers} on {kinds}{speed}")
    if summary.ring_cause and stored.config(paths).training.collectives != "ring":
        cause, _, advice = summary.ring_cause.partition(". ")
        fix = advice or "Give each worker a GPU of its own, or keep to the ring with `collectives: ring`"
        yield Check("all", "nccl", "warning", f"not used, because {cause}", fix)
