"""The messages between supervisor, agent and worker: JSON objects with a `type`, one per line.

Supervisor to agent
    configure   the run's folders, interpreter and environment; answered by `ready`
    file        a piece of a project file that the agent asked for with `need`; `shipped` follows the last
    reserve     hold ports for an attempt; answered by `ports`
    listen, dial   try the peers' addresses; answered by `listening` and `dialed`
    flush       send any newer checkpoints (see `store.mirror`); answered by `flushed`
    launch      start this host's workers; each is answered by `started`
    tell        pass `message` on to every worker: `stop` (checkpoint and leave) or `release` (all are done)
    stack       dump one worker's Python stack; answered by `stack`
    clear       kill every worker; answered by `cleared`
    collect     send the last checkpoints, and the script's files as `run_file` and `work_file`; answered by `collected`
    clean       remove old runs; answered by `cleaned`
    ping        proof of life

Agent to supervisor
    beat        proof of life, with each worker's latest `progress`, CPU and memory
    log         a piece of a remote worker's output
    terminated  it got SIGTERM from a scheduler, and leaves the stop to the supervisor
    done        for a worker without our code in it, which has exited with 0 though nobody asked it to stop
    exited, frozen, notice, and `unusable` when the host cannot run workers at all

Worker to supervisor, with `attempt` and `rank` added by the agent
    progress    see `Phase`
    done        the script has reached its end, with its threads and exit hooks. A run succeeds only on this word.
    stopped     the worker left at an agreed step
    error       the script failed: `kind`, `message`, `detail`, `victim` and `retry`
    epoch, checkpoint, resumed, file, tracker, notice   copied to the journal

Worker to agent
    import_env  the variables under which the script imports TensorFlow
    exec        the script replaces itself with another program
    interrupted the script has ended after it handled a SIGTERM by itself
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

BEAT_INTERVAL = 0.25
REPLIES = ("ports", "listening", "dialed", "flushed")
JOURNALED = ("epoch", "checkpoint", "resumed", "file", "tracker", "notice")

# A worker writes this line to its log before its traceback. The view shows only the culprit's, from the journal.
END_OF_OUTPUT = "--- tflaunch: this worker ended with an error ---"

EVENT_MARK = "tflaunch-event "  # starts a line of `tflaunch worker --events`
ALLREDUCE_PROGRAM = "<allreduce>"  # in place of a script: the one that `doctor` runs, which every host has
INPUT_MODES = ("slice", "shard", "own")
SETTINGS_VARIABLE = "TFLAUNCH_WORKER_SETTINGS"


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
    probe: tuple[int, int] | None = None  # for `verify`: the steps to record, and how far to nudge the weights


@dataclass
class WorkerSettings:
    """What a worker is told at its start, beside its TF_CONFIG."""

    run_dir: str
    checkpoint_dir: str
    launch: int = 0  # the attempt at which the user last typed `up` or `restart`
    expected_step: int | None = None  # the newest checkpoint that the journal knows of
    peers: list[str] = field(default_factory=list)  # addresses that may reach the worker's port, beside loopback
    secret_keys: list[str] = field(default_factory=list)  # variables whose values an error must not quote
    hide_accelerators: bool = False
    nccl: bool = False
    history: tuple[int, float] = (0, 0.0)  # the run's failures so far, and its seconds
    trackers: dict[str, str] = field(default_factory=dict)  # the ids of the tasks that earlier attempts began
    training: Training = field(default_factory=Training)

    @classmethod
    def from_json(cls, text: str) -> WorkerSettings:
        data = json.loads(text)
        return cls(**{**data, "training": Training(**data["training"])})


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def is_peer_error(text: str) -> bool:
    """Whether an error only says that another worker went away."""
    signs = ("Stream removed", "Socket closed", "Connection reset", "failed to connect to all addresses")
    return "ollective" in text and any(sign in text for sign in (*signs, "Connection refused", "Broken pipe"))
