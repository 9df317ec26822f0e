"""What is stored of a sweep. How far it has come is not: each point's own run knows that."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tflaunch.errors import UsageError
from tflaunch.store import runs, stored
from tflaunch.store.files import write_atomically
from tflaunch.store.paths import RunPaths
from tflaunch.sweep import grid

FORMAT = 1
_FILE = "sweep.json"


def sweeps_folder() -> Path:
    return runs.runs_folder().with_name("sweeps")


@dataclass
class Sweep:
    name: str
    created: float
    project: str
    script: str
    args: list[str]
    axes: list[grid.Axis]
    seed: int
    sources: dict[str, str]
    options: dict[str, Any]  # the other settings that bear on a result
    variables: list[str]  # names alone: the values may be secrets
    cores: int  # of this machine
    demand: list[int]  # how many of them each point asks for
    parallel: int = 1  # the most points that any command has run at a time
    best: tuple[str, str] | None = None  # a metric, and "min" or "max"

    @property
    def folder(self) -> Path:
        return sweeps_folder() / self.name

    @property
    def points(self) -> list[grid.Point]:
        return grid.points(self.axes)

    def run(self, point: grid.Point) -> RunPaths:
        return runs.named(f"{self.name}.{point.number}")

    def started(self) -> list[grid.Point]:
        return [point for point in self.points if has_started(self.run(point))]

    def warning(self, point: grid.Point) -> str | None:
        demand = self.demand[point.number - 1]
        return f"asks for {demand} cores, and this machine has {self.cores}" if demand > self.cores else None

    def save(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self.folder / _FILE, json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode())


def has_started(paths: RunPaths) -> bool:
    """One whose journal is lost still has its logs, and must not be deleted as if it had never begun."""
    return paths.has_events or bool(paths.worker_logs())


def load(name: str) -> Sweep | None:
    path = sweeps_folder() / name / _FILE
    if "/" in name or not path.is_file():
        return None
    return replace(stored.load(path, Sweep, "Start the sweep again under another --name", FORMAT), name=name)


def all_sweeps() -> list[Sweep]:
    """Those that can be read, newest first."""
    found = []
    for folder in sweeps_folder().glob("*"):
        with suppress(UsageError, OSError):
            if sweep := load(folder.name):
                found.append(sweep)
    return sorted(found, key=lambda sweep: -sweep.created)
