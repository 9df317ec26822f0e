"""What starting, a failure and the insurance against one cost."""

from __future__ import annotations

import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from bench import KERAS, PEERS, TFLAUNCH, TORCH, Bench, Contender, under_tflaunch, until, warm_up
from figures import Figure, interleave

TRAINING_TIME = 3.0  # before the kill, so that there are checkpoints and a position to regain
MINUTES = 10


@dataclass
class Life:
    start: float
    recovery: float = 0.0
    memory: float = 0.0  # MiB, of the launcher's own processes


def _first_step(note: str, attempt: int, rank: int = 0) -> tuple[float, int]:
    path = Path(f"{note}-{rank}")
    line = until(lambda: path.exists() and path.read_text().splitlines()[attempt:])[0]
    return float(line.split()[0]), int(line.split()[1])


def _life(*command: object, victim: int | None, **env: object) -> Life:
    with Bench() as bench:
        note, began = bench.new_path(), time.time()
        process = psutil.Process(bench.start(*command, "mlp", "--note", note, **env).pid)
        life = Life(_first_step(note, 0)[0] - began)
        if victim is not None:
            time.sleep(TRAINING_TIME)
            ours = [
                child
                for child in process.children(True)
                if {"tflaunch.supervisor", "tflaunch.agent"} & {*child.cmdline()}
            ]
            life.memory = sum(one.memory_info().rss for one in ours or [process]) / 2**20
            pid, killed = _first_step(note, 0, victim)[1], time.time()
            os.kill(pid, signal.SIGKILL)
            life.recovery = _first_step(note, 1)[0] - killed
    return life


def restart(repeats: int) -> Iterator[Figure]:
    ranks = {name: iter([0, 1] * repeats) for name in ("ours", "torch")}
    torchrun = PEERS / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=3"
    lives = interleave(
        repeats,
        {
            "cold": partial(_life, sys.executable, KERAS, victim=None),
            "ours": lambda: _life(TFLAUNCH, "up", "--workers", 2, KERAS, victim=next(ranks["ours"])),
            # Without this variable, its workers do not find each other again.
            "torch": lambda: _life(*torchrun, TORCH, victim=next(ranks["torch"]), TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1),
        },
    )

    def of(name: str, field: str) -> list[float]:
        return [getattr(life, field) for life in lives[name]]

    cold, recovery = "`python script.py` to its first step", "Kill to the first new step"
    yield Figure(recovery, cold, "s", of("ours", "recovery"), of("cold", "start"), at_most=0.25)
    yield Figure(recovery, "torchrun", "s", of("ours", "recovery"), of("torch", "recovery"), at_most=0.5)
    yield Figure(
        "Command to the first step, 2 workers", cold, "s", of("ours", "start"), of("cold", "start"), at_most=1.3
    )
    yield Figure(
        "Memory of supervisor and agent", "torchrun's", "MiB", of("ours", "memory"), of("torch", "memory"), 0.5
    )


def checkpoints(repeats: int) -> Iterator[Figure]:
    args = "wide", "--steps", 16
    with Bench() as bench:
        default, never = (
            under_tflaunch(bench, args),
            under_tflaunch(bench, args, "--checkpoint-every", "1000000000steps"),
        )
        warm_up(default, never)
        # A turn is long enough for the default interval. If anything, the pauses make it save more often.
        epochs = round(30 / never.train(2))
        times = interleave(repeats, {"default": partial(default.train, epochs), "never": partial(never.train, epochs)})
    ours, theirs = ([epochs * seconds for seconds in times[name]] for name in ("default", "never"))
    yield Figure("Training time with default checkpoints of 100 MB", "No checkpoints", "s", ours, theirs, at_most=1.02)


def _epochs_per_second(contender: Contender, seconds: float, kill_at: float | None = None) -> float:
    """Only epochs that were not trained before count."""
    began, first = time.monotonic(), contender.epoch
    while (spent := time.monotonic() - began) < seconds:
        contender.release()
        if kill_at is not None and spent >= kill_at:
            kill_at = None
            os.kill(random.choice(contender.pids), signal.SIGKILL)
        contender.arrive()
    return (contender.epoch - first) / spent


def useful(repeats: int) -> Iterator[Figure]:
    random.seed(0)
    with Bench() as bench:
        hit, calm = (under_tflaunch(bench, ["mlp"]) for _ in range(2))
        warm_up(hit, calm)
        measures = {
            "hit": lambda: _epochs_per_second(hit, 60, kill_at=random.uniform(5, 50)),
            "calm": partial(_epochs_per_second, calm, 15),
        }
        rates = interleave(max(repeats, MINUTES), measures)
    measure = "Useful training, with one kill a minute"
    yield Figure(measure, "An undisturbed run", "epochs/s", rates["hit"], rates["calm"], at_least=0.95)
