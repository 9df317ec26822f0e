"""How quick `status` is, and how each cost grows when the job is ten times as large."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import TFLAUNCH, Bench
from figures import Figure, interleave

from tflaunch.store import checkpoints
from tflaunch.store.journal import JournalWriter
from tflaunch.store.paths import RunPaths

STEPS_PER_EVENT = 10  # a step of 25 ms


def _store_run(home: Path, name: str, steps: int) -> None:
    paths = RunPaths(home / "runs" / name)
    paths.create()
    paths.config.write_text("{}")
    journal = JournalWriter(paths)
    journal.append({"type": "run", "format": 1, "name": name, "script": "train.py", "seed": 0, "raw": False})
    journal.append({"type": "attempt", "attempt": 0, "restart": False, "hosts": ["localhost"] * 2})
    for step in range(STEPS_PER_EVENT, steps + 1, STEPS_PER_EVENT):
        rows = [{"rank": rank, "step": step, "step_time": 0.025, "cpu": 99.0, "memory": 2**29} for rank in range(2)]
        journal.append({"type": "progress", "workers": rows, "step": step, "metrics": {"loss": 1 / step}})
    journal.append({"type": "state", "state": "succeeded"})
    journal.close()


def _home(bench: Bench, runs: int, steps: int) -> str:
    home = bench.new_path()
    for number in range(runs):
        _store_run(Path(home), f"train-{number}", steps)
    return home


def _command(bench: Bench, home: str, *args: object) -> Callable[[], float]:
    return partial(bench.seconds, TFLAUNCH, *args, TFLAUNCH_HOME=home, TFLAUNCH_COLD_START=1)


def status(repeats: int) -> Iterator[Figure]:
    with Bench() as bench:
        measures = {
            "import": partial(bench.seconds, sys.executable, "-c", "import typer, rich.table"),
            "short": _command(bench, _home(bench, 1, 100), "status"),
            "long": _command(bench, _home(bench, 1, 10**6), "status"),
        }
        times = interleave(3 * repeats, measures)
    yield Figure("`tflaunch status`", "Importing typer and rich.table", "s", times["short"], times["import"], at_most=2)
    yield Figure("`tflaunch status` after a million steps", "After a hundred", "s", times["long"], times["short"])


def _save_and_load(folder: Path, data: bytes) -> float:
    began, position = time.perf_counter(), checkpoints.Position(1, 0, False, 0)
    with checkpoints.Draft(folder) as draft:
        draft.commit(position, {"arrays": (blob := draft.add([data]))})
    checkpoints.read_blob(folder / position.name, blob)
    seconds = time.perf_counter() - began
    shutil.rmtree(folder)
    return seconds


def tenfold(repeats: int) -> Iterator[Figure]:
    with Bench() as bench:
        Path(idle := bench.new_path()).touch()
        Path(loud := bench.new_path()).write_text(
            "import sys\nfor _ in range(int(sys.argv[1]) * 100):\n    sys.stdout.write(('x' * 99 + '\\n') * 100)\n"
        )
        home = bench.new_path()
        cases: list[tuple[str, int, Callable[[int], Callable[[], float]]]] = [
            (
                "`report` of {:,} steps",
                10**5,
                lambda steps: _command(bench, _home(bench, 1, steps), "report", "-o", "r.html"),
            ),
            ("A run that prints {} MB", 10, lambda size: _command(bench, home, "up", "-n", 2, loud, size)),
            (
                "Saving and loading {} MB",
                20,
                lambda size: partial(_save_and_load, bench.folder / "c", os.urandom(size * 10**6)),
            ),
            ("`status` among {:,} stored runs", 100, lambda runs: _command(bench, _home(bench, runs, 100), "status")),
            ("`ls` of {:,} stored runs", 100, lambda runs: _command(bench, _home(bench, runs, 100), "ls")),
            ("A run of {} trivial workers", 6, lambda workers: _command(bench, home, "up", "-n", workers, idle)),
        ]
        for measure, size, make in cases:
            times = interleave(repeats, {"small": make(size), "large": make(10 * size)})
            yield Figure(measure.format(10 * size), "A tenth of that", "s", times["large"], times["small"], at_most=10)
