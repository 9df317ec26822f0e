"""What `--dry-run` prints."""

import os
import shlex

from tflaunch import text
from tflaunch.agent import machine
from tflaunch.backends import registry
from tflaunch.config import placement
from tflaunch.config.hosts import split_target
from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.runs import recipes
from tflaunch.store import runs
from tflaunch.supervisor import launches
from tflaunch.transports import shipment
from tflaunch.wire import targets

FIRST_SHOWN_PORT = 20000


def _address(config: RunConfig, host: HostConfig) -> str:
    return "127.0.0.1" if len(config.hosts) == 1 else host.address or split_target(host.name)[1]


def _machines(config: RunConfig, here: placement.Machine) -> dict[str, placement.Machine]:
    """By host, as far as is known without contacting any."""
    return {host.name: here if host.is_local else placement.Machine([], 1, []) for host in config.hosts}


def hosts_by_rank(config: RunConfig, here: placement.Machine) -> list[str]:
    known = _machines(config, here)
    slots = {host.name: placement.slots(host, known[host.name]) for host in config.hosts if not host.spare}
    return placement.place(slots, config.workers or sum(slots.values()))


def describe(config: RunConfig, env: dict[str, str]) -> str:
    if backend := registry.named(config.scheduler):
        return backend.describe(config, env)
    here = machine.inspect({**os.environ, **env})
    workers = launches.assign(config, hosts_by_rank(config, here), _machines(config, here))
    first_port = config.ports[0] if config.ports else FIRST_SHOWN_PORT
    endpoints = [placement.endpoint(_address(config, worker.host), first_port + worker.index) for worker in workers]
    lines = [
        f"{runs.likely_name(config)}: {text.plural(len(workers), 'worker')} in {config.project}",
        "Nothing is started. The ports are examples: free ones are chosen at the start.",
    ]
    if config.has_remote_hosts:
        files = shipment.gather(config).files
        sent = f"{text.plural(len(files), 'file')} ({text.size(sum(size for size, *_ in files.values()))})"
        lines.append(f"No host was contacted, so their GPUs and addresses are not known. Each gets {sent}.")
    lines += recipes.describe(config)
    lines += [f"{host.name} is a spare." for host in config.hosts if host.spare]
    for worker in workers:
        device = "no GPU" if worker.share.gpu is None else f"GPU {worker.share.gpu}"
        lines += [
            "",
            f"rank {worker.rank} on {worker.host.name}"
            + f": {text.plural(worker.share.threads, 'core')}, {device}" * worker.host.is_local,
            f"  {shlex.join([worker.host.python, *targets.words(config.script), *config.args])}",
            f"  TF_CONFIG={placement.tf_config(endpoints, worker.rank)}",
            *([] if worker.share.gpu is None else [f"  CUDA_VISIBLE_DEVICES={worker.share.gpu}"]),
            *(f"  {key}=***" for key in env),
        ]
    return text.printable("\n".join(lines) + "\n")
