"""From a placement to each host's `LaunchOrder`."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from tflaunch.config import placement
from tflaunch.config.placement import Machine
from tflaunch.config.run import HostConfig, RunConfig, Share
from tflaunch.store.summary import Summary
from tflaunch.supervisor.connection import Connection, Context
from tflaunch.wire.messages import WorkerStart
from tflaunch.wire.peers import AttemptPlan
from tflaunch.wire.settings import SETTINGS_VARIABLE, Training, WorkerSettings


class Seat(NamedTuple):
    """Where a rank computes."""

    host: str
    gpu: str | None
    card: str | None = None  # which also tells that two hosts, such as two pods, have the same one


@dataclass(frozen=True)
class Assignment:
    rank: int
    host: HostConfig
    index: int  # among its host's workers
    share: Share


def assign(config: RunConfig, hosts: Sequence[str], machines: Mapping[str, Machine]) -> list[Assignment]:
    by_name = {host.name: host for host in config.hosts}
    assigned: list[Assignment] = []
    for name, count in Counter(hosts).items():
        for index, share in enumerate(placement.divide(by_name[name], machines[name], count, config.cores)):
            assigned.append(Assignment(len(assigned), by_name[name], index, share))
    return assigned


def plan(
    attempt: int,
    context: Context,
    summary: Summary,
    step: int | None,
    peers: list[str],
    seats: Sequence[Seat],
    folder_ids: list[str],
) -> AttemptPlan:
    """What all hosts are told alike."""
    return {
        "type": "launch",
        "attempt": attempt,
        "launch": context.launch,
        "expected_step": step,
        "peers": peers,
        "has_gpus": any(seat.gpu for seat in seats),
        "against_nccl": against_nccl(seats),
        "folder_ids": folder_ids,
        "history": (len(summary.failures), summary.elapsed),
        "trackers": {} if context.config.is_searcher else summary.trackers,  # its next attempt has other trials
        "plans": summary.plans,
        "void_fits": summary.void_fits,
        "training": asdict(context.config.training),
    }


def against_nccl(seats: Sequence[Seat]) -> str:
    first_on: dict[object, int] = {}
    for rank, seat in enumerate(seats):
        if not seat.gpu:
            return f"rank {rank} has no GPU" if any(other.gpu for other in seats) else "no worker has a GPU"
        if (first := first_on.setdefault(seat.card or seat, rank)) != rank:
            return f"ranks {first} and {rank} are on one card, which NCCL refuses"
    return ""


def neighbours_of(agent: Connection, of_ranks: Sequence[Connection]) -> dict[int, Connection]:
    """The ranks that have another run folder than a host's, and yet a disk in common with it."""
    folder, disks = agent.facts["folder_id"], set(agent.facts["disks"])
    apart = {rank: other for rank, other in enumerate(of_ranks) if other.facts["folder_id"] != folder}
    return {rank: other for rank, other in apart.items() if disks.intersection(other.facts["disks"])}


def send(
    agent: Connection,
    plan: AttemptPlan,
    shares: Mapping[int, Share],
    size: int,
    tf_config: Callable[[int], str],
    neighbours: Mapping[int, Connection] | None = None,
) -> None:
    """Start a host's workers. `shares` is by rank, and `size` counts the workers of all hosts."""
    theirs = {disk for other in (neighbours or {}).values() for disk in other.facts["disks"]}
    settings = WorkerSettings(
        agent.facts["run_dir"],
        agent.facts["checkpoint_dir"],
        plan["launch"],
        plan["expected_step"],
        plan["peers"],
        secret_keys=list(agent.context.env),
        hide_accelerators=agent.host.gpus == [],
        has_gpus=plan["has_gpus"],
        against_nccl=plan["against_nccl"],
        history=plan["history"],
        trackers=plan["trackers"],
        plans=plan["plans"],
        void_fits=plan["void_fits"],
        sharers=[rank for rank, one in enumerate(plan["folder_ids"]) if one == agent.facts["folder_id"]],
        neighbours=sorted(neighbours or ()),
        common_disks=sorted(theirs.intersection(agent.facts["disks"])),
        training=Training(**plan["training"]),
        search=agent.context.config.search,
    )
    workers: list[WorkerStart] = []
    for rank, share in shares.items():
        defaults = placement.share_environment(share)
        env = {
            "TF_CONFIG": tf_config(rank),
            "TFLAUNCH_RANK": str(rank),
            "TFLAUNCH_WORLD_SIZE": str(size),
            "TFLAUNCH_ATTEMPT": str(plan["attempt"]),
            "TFLAUNCH_RUN_DIR": settings.run_dir,
            "CUDA_VISIBLE_DEVICES": defaults.pop("CUDA_VISIBLE_DEVICES"),
        }
        if not agent.context.config.raw:
            env[SETTINGS_VARIABLE] = json.dumps(asdict(replace(settings, gpu=share.gpu)))
        workers.append({"rank": rank, "env": env, "defaults": defaults, "cpus": share.cpus, "gpu": share.gpu})
    agent.send({"type": "launch", "attempt": plan["attempt"], "workers": workers, "peers": settings.peers})
