"""Sampling a process: with psutil where it is installed, else from /proc."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

try:
    import psutil
except ImportError:
    psutil = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Sample:
    cpu_seconds: float
    memory: int
    io_bytes: int
    stopped: bool


def sample(pid: int) -> Sample | None:
    return _from_psutil(pid) if psutil else from_proc(pid)


def _from_psutil(pid: int) -> Sample | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        with process.oneshot():
            cpu, stopped = sum(process.cpu_times()[:4]), process.status() == psutil.STATUS_STOPPED
            return Sample(cpu, process.memory_info().rss, _io_bytes(pid), stopped)
    return None


def from_proc(pid: int) -> Sample | None:
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        cpu = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return Sample(cpu, int(fields[21]) * os.sysconf("SC_PAGE_SIZE"), _io_bytes(pid), fields[0] == "T")
    return None


def _io_bytes(pid: int) -> int:
    with suppress(OSError):
        return sum(int(line.split()[1]) for line in Path(f"/proc/{pid}/io").read_text().splitlines()[:2])
    return 0


def descendants(pid: int) -> list[int]:
    found: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found
