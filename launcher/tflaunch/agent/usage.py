"""Sampling a process with the standard library, which is all that a remote agent has."""

import glob
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tflaunch import processes


@dataclass(frozen=True)
class Sample:
    cpu_seconds: float
    memory: int
    io_bytes: int
    stopped: bool


def sample(pid: int) -> Sample | None:
    """None once the process has gone."""
    with suppress(OSError, IndexError, ValueError):
        if sys.platform != "linux":  # macOS has no /proc
            asked = subprocess.run(["ps", "-o", "time=,rss=,state=", "-p", str(pid)], capture_output=True, text=True)
            clock, kib, state = asked.stdout.split()
            cpu = sum(float(part) * 60**power for power, part in enumerate(reversed(clock.split(":"))))
            return Sample(cpu, 1024 * int(kib), 0, state.startswith("T"))
        fields = processes.stat(pid)
        cpu = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return Sample(cpu, int(fields[21]) * os.sysconf("SC_PAGE_SIZE"), _io_bytes(pid), fields[0] == b"T")
    return None


def start_time(pid: int) -> int | None:
    """With its id, this identifies a process."""
    with suppress(OSError):
        return int(processes.stat(pid)[19])
    return None


def _io_bytes(pid: int) -> int:
    with suppress(OSError):
        return sum(int(line.split()[1]) for line in Path(f"/proc/{pid}/io").read_text().splitlines()[:2])
    return 0


def descendants(pid: int) -> list[int]:
    found: list[int] = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):  # `Path.glob` raises if the process ends meanwhile
        with suppress(OSError):
            for child in map(int, Path(listing).read_text().split()):
                found += [child, *descendants(child)]
    return found
