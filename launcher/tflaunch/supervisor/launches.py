"""Turning a placement into each host's `launch` message."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from tflaunch.config import placement
from tflaunch.config.config import HostConfig, RunConfig
from tflaunch.config.placement import Machine, Share
from tflaunch.wire.protocol import SETTINGS_VARIABLE, Message, WorkerSettings


@dataclass(frozen=True)
class Seat:
    rank: int
    host: HostConfig
    index: int  # among its host's workers
    share: Share


def seat(config: RunConfig, hosts: Sequence[str], machines: Mapping[str, Machine]) -> list[Seat]:
    by_name = {host.name: host for host in config.hosts}
    seats: list[Seat] = []
    for name, count in Counter(hosts).items():
        for index, share in enumerate(placement.divide(by_name[name], machines[name], count, config.cores)):
            seats.append(Seat(len(seats), by_name[name], index, share))
    return seats


def launch_message(
    attempt: int, own: Sequence[Seat], endpoints: Sequence[str], settings: WorkerSettings, raw: bool
) -> Message:
    workers = []
    for place in own:
        env = {
            "TF_CONFIG": placement.tf_config(endpoints, place.rank),
            "TFLAUNCH_RANK": str(place.rank),
            "TFLAUNCH_WORLD_SIZE": str(len(endpoints)),
            "TFLAUNCH_ATTEMPT": str(attempt),
            "TFLAUNCH_RUN_DIR": settings.run_dir,
        }
        if not raw:
            env[SETTINGS_VARIABLE] = json.dumps(asdict(replace(settings, hide_accelerators=place.host.gpus == [])))
        defaults = placement.share_environment(place.share)
        env["CUDA_VISIBLE_DEVICES"] = defaults.pop("CUDA_VISIBLE_DEVICES")
        workers.append({"rank": place.rank, "env": env, "defaults": defaults, "cpus": place.share.cpus})
    return {"type": "launch", "attempt": attempt, "workers": workers, "peers": settings.peers}


def can_use_nccl(seats: Sequence[Seat]) -> bool:
    """NCCL refuses two workers on one GPU."""
    devices = {(place.host.name, place.share.gpu) for place in seats if place.share.gpu is not None}
    return len(devices) == len(seats) > 1
