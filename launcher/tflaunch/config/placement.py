"""Which worker runs where, with what share of its host, and under which TF_CONFIG."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tflaunch.config.run import HostConfig, Share


@dataclass(frozen=True)
class Machine:
    """What a host has to give."""

    cpus: list[int]  # the affinity mask
    cores: int  # fewer than `cpus` under a cgroup quota
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    visible: str | None = None  # the CUDA_VISIBLE_DEVICES under which the run was started there
    cards: dict[str, str] = field(default_factory=dict)  # by GPU, where known: what tells its card from all others


def usable_gpus(host: HostConfig, machine: Machine) -> list[str]:
    """The user's indexes count within the machine's GPUs, and so never lead out of a CUDA_VISIBLE_DEVICES."""
    if host.gpus is None:
        return machine.gpus
    if all(index < len(machine.gpus) for index in host.gpus):
        return [machine.gpus[index] for index in host.gpus]
    return [str(index) for index in host.gpus]


def missing_gpus(host: HostConfig, machine: Machine) -> str | None:
    """Why the GPUs that the user names cannot be had. Where nothing is known of the machine's, the workers find out."""
    count, is_known = len(machine.gpus), machine.gpus or machine.visible is not None
    if not host.gpus or not is_known or set(usable_gpus(host, machine)) <= set(machine.gpus):
        return None
    has = "no GPU" if not count else "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
    within = "" if machine.visible is None else f" within its CUDA_VISIBLE_DEVICES={machine.visible}"
    return f"has {has}{within}" + f", and no GPU {max(host.gpus)}" * bool(count)


def slots(host: HostConfig, machine: Machine) -> int:
    """How many workers a host takes by default."""
    return host.workers or len(usable_gpus(host, machine)) or 1


def place(slots_by_host: Mapping[str, int], workers: int) -> list[str]:
    """The host of each rank. Slots fill in the spec's order, and workers beyond them are dealt round."""
    seats = [host for host, count in slots_by_host.items() for _ in range(count)]
    counts = Counter(seats[rank % len(seats)] for rank in range(workers))
    return [host for host in slots_by_host for _ in range(counts[host])]


def divide(host: HostConfig, machine: Machine, workers: int, cores: int | None) -> list[Share]:
    if host.seats:
        return [host.seats[index % len(host.seats)] for index in range(workers)]
    threads = cores or max(1, machine.cores // workers)
    # A run that takes a small part of the machine floats: pinned, it would share its cores with every other such run.
    pinned = len(machine.cpus) / 2 < threads * workers <= len(machine.cpus)
    gpus = usable_gpus(host, machine)
    cpus = [machine.cpus[index * threads : (index + 1) * threads] if pinned else [] for index in range(workers)]
    given = [gpus[index % len(gpus)] if gpus else None for index in range(workers)]
    return [Share(threads, own, gpu, machine.cards.get(gpu or "")) for own, gpu in zip(cpus, given, strict=True)]


def endpoint(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def tf_config(endpoints: Sequence[str], rank: int) -> str:
    return json.dumps({"cluster": {"worker": list(endpoints)}, "task": {"type": "worker", "index": rank}})


def share_environment(share: Share) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": "-1" if share.gpu is None else share.gpu,
        # The order of `nvidia-smi`, NVML and Slurm. CUDA's own puts the fastest card first.
        **({} if share.gpu is None else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_NUM_INTRAOP_THREADS": str(share.threads),
        # With a single thread, an op that waits for Python would hold up the collectives.
        "TF_NUM_INTEROP_THREADS": str(max(2, share.threads)),
    }
