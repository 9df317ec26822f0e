"""Many trials at once: a parallel sweep, `tune`, and how a sweep's cost grows."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import SUBJECTS, TFLAUNCH, Bench, free_ports, on_cores
from figures import Figure, interleave

SCRIPT = SUBJECTS / "small_trials.py"
RATES = [number / 1000 for number in range(1, 9)]


def _loops(bench: Bench, epochs: int, *shares: list[float]) -> float:
    """A shell loop on a core of its own for each share of the trials."""
    began, loop = time.perf_counter(), 'for rate in $2; do "$0" "$1" --rate "$rate" --epochs "$3" || exit; done'
    commands = [
        (*on_cores(core), "sh", "-c", loop, sys.executable, SCRIPT, " ".join(map(str, rates)), epochs)
        for core, rates in enumerate(shares)
    ]
    if any(process.wait() for process in [bench.start(*command) for command in commands]):
        bench.fail()
    return time.perf_counter() - began


def _sweep(bench: Bench, *args: object, **env: object) -> float:
    with Bench() as apart:  # a home outside the project, and an empty one each time
        return bench.seconds(TFLAUNCH, "sweep", *args, TFLAUNCH_HOME=apart.folder, **env)


def sweep(repeats: int) -> Iterator[Figure]:
    grid = "rate=" + ",".join(map(str, RATES))
    for epochs, length in ((10, "ten epochs"), (1, "one epoch")):
        with Bench() as bench:
            measures = {
                "ours": partial(_sweep, bench, "--parallel", 2, "--arg-grid", grid, SCRIPT, "--epochs", epochs),
                "loop": partial(_loops, bench, epochs, RATES),
                "loops": partial(_loops, bench, epochs, RATES[:4], RATES[4:]),
            }
            times = interleave(repeats, measures)
        measure = f"8 trials of {length}, `sweep --parallel 2`"
        yield Figure(measure, "A shell loop on one core", "s", times["ours"], times["loop"], at_most=0.55)
        yield Figure(measure, "Two shell loops of 4, on one core each", "s", times["ours"], times["loops"])


def _by_hand(bench: Bench) -> float:
    """KerasTuner's own distributed mode, until its chief has ended."""
    began, command = time.perf_counter(), (sys.executable, SCRIPT, "--folder", bench.new_path())
    oracle = {
        "KERASTUNER_ORACLE_IP": "127.0.0.1",
        "KERASTUNER_ORACLE_PORT": free_ports(1)[0],
        "no_grpc_proxy": "127.0.0.1",
    }
    processes = [bench.start(*command, KERASTUNER_TUNER_ID="chief", **oracle)]
    processes += [
        bench.start(*on_cores(core), *command, KERASTUNER_TUNER_ID=f"tuner{core}", **oracle) for core in (0, 1)
    ]
    if any(process.wait() for process in processes):
        bench.fail()
    return time.perf_counter() - began


def tune(repeats: int) -> Iterator[Figure]:
    with Bench() as bench:
        measures = {
            "ours": lambda: bench.seconds(TFLAUNCH, "tune", "--workers", 2, SCRIPT, "--folder", bench.new_path()),
            "by hand": partial(_by_hand, bench),
            "plain": lambda: bench.seconds(*on_cores(0), sys.executable, SCRIPT, "--folder", bench.new_path()),
        }
        times = interleave(repeats, measures)
    measure = "A KerasTuner search of 8 trials, `tune --workers 2`"
    yield Figure(measure, "KerasTuner's distributed mode, launched by hand", "s", times["ours"], times["by hand"])
    yield Figure(measure, "`python` on one core", "s", times["ours"], times["plain"])


def many_points(repeats: int) -> Iterator[Figure]:
    with Bench() as bench:
        Path(idle := bench.folder / "idle.py").touch()

        def points(count: int) -> float:
            grid = "A=" + ",".join(map(str, range(count)))
            return _sweep(bench, "--parallel", 2, "--env-grid", grid, idle, TFLAUNCH_COLD_START=1)

        times = interleave(repeats, {"small": partial(points, 100), "large": partial(points, 1000)})
    yield Figure(
        "A sweep of 1,000 trivial points, `--parallel 2`", "One of 100", "s", times["large"], times["small"], at_most=10
    )
