"""What a worker is told at its start."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

ALLREDUCE_PROGRAM = "<allreduce>"  # in place of a script: the one that `doctor` runs, which every host has
INPUT_MODES = ("slice", "shard", "own")
SETTINGS_VARIABLE = "TFLAUNCH_WORKER_SETTINGS"
SEARCH_SECRET_VARIABLE = "TFLAUNCH_SEARCH_SECRET"  # by which a chief and its searchers know each other


@dataclass
class Training:
    """The user's choices that act inside a worker."""

    seed: int = 0
    cpus: int = 1  # of the machine where the run was started, on which one process would have run
    checkpoint_every: tuple[str, float] | None = None  # ("seconds" | "steps" | "epoch", count); None adapts
    checkpoint_keep: int = 3
    input: str = "slice"
    guard: bool = True
    gradient_check: bool = True
    sync_batchnorm: bool = True
    allow_untested_keras: bool = False
    collectives: str = "auto"
    shares: str = "even"  # "even", "auto", or a number for each rank, as in "3,1"
    compress: str = "none"
    probe: tuple[int, int] | None = None  # for `verify`: the steps to record, and how far to nudge the weights


@dataclass
class Search:
    """A run's part in `tflaunch tune`."""

    id: str
    searcher: int = 0  # counted from 1. The chief has 0.
    hosts: int = 1  # how many the searchers are on
    address: str = "127.0.0.1"  # the chief's
    peers: list[str] = field(default_factory=list)  # addresses that may reach the chief's ports, beside loopback
    port_range: tuple[int, int] | None = None
    ports: list[int] = field(default_factory=list)  # for a searcher: those that the chief has taken
    chiefs_folder: str = ""  # for a searcher that has the chief's disk: the chief's run folder


@dataclass
class WorkerSettings:
    """Passed as JSON in `SETTINGS_VARIABLE`, beside its TF_CONFIG."""

    run_dir: str
    checkpoint_dir: str
    launch: int = 0  # the attempt at which the user last typed `up` or `restart`
    expected_step: int | None = None  # the newest checkpoint that the journal knows of
    peers: list[str] = field(default_factory=list)  # addresses that may reach the worker's port, beside loopback
    secret_keys: list[str] = field(default_factory=list)  # variables whose values an error must not quote
    hide_accelerators: bool = False
    gpu: str | None = None  # the one that this worker is given
    has_gpus: bool = False  # whether any worker is given one
    against_nccl: str = "no worker has a GPU"  # why the workers' places rule NCCL out, if they do
    history: tuple[int, float] = (0, 0.0)  # the run's failures so far, and its seconds
    trackers: dict[str, str] = field(default_factory=dict)  # the ids of the tasks that earlier attempts began
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)  # the latest for each key of `begin_again`
    void_fits: list[int] = field(default_factory=list)  # the training calls whose steps may have been wrong
    sharers: list[int] = field(default_factory=list)  # the ranks that have this very run folder, on any host
    neighbours: list[int] = field(default_factory=list)  # the other ranks that have one of this host's disks
    common_disks: list[str] = field(default_factory=list)  # those disks
    training: Training = field(default_factory=Training)
    search: Search | None = None

    @classmethod
    def from_json(cls, text: str) -> WorkerSettings:
        data = json.loads(text)
        search = data["search"] and Search(**data["search"])
        return cls(**{**data, "training": Training(**data["training"]), "search": search})
