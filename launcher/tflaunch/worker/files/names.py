"""What a path stands for: which disk it is on, and whether the clock or the worker has named it."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

CLOCK = re.compile(r"[0-9](?:[_.:T -]?[0-9]){5,}")  # a date or a time in a name

_NUMBER = re.compile(r"[0-9]+")
_OVER_A_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "panfs", "wekafs", "fuse.", "virtiofs")


def local_path(path: Any) -> str | None:
    """The absolute path, or None for an open file, a URL or no name at all."""
    if not isinstance(path, str | bytes | os.PathLike) or "://" in (text := os.fsdecode(path)) or not text:
        return None
    # `abspath` would take "link/.." for the folder that holds the link.
    return os.path.realpath(text) if ".." in text.split(os.sep) else os.path.abspath(text)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def differ_by_the_clock(mine: str, theirs: str, workers: list[tuple[int, int]]) -> bool:
    """Whether two paths are one name at two times. `workers` pairs numbers that name a worker, which are no time."""
    if mine == theirs or CLOCK.sub("#", mine) != CLOCK.sub("#", theirs):
        return False
    pairs = zip(map(int, _NUMBER.findall(mine)), map(int, _NUMBER.findall(theirs)), strict=False)
    return not any(pair in workers and pair[0] != pair[1] for pair in pairs)


def parting(mine: str, theirs: str) -> tuple[str, str]:
    """Two paths of equal depth, each without the end that they have in common."""
    while os.path.basename(mine) == os.path.basename(theirs) and mine != theirs:
        mine, theirs = os.path.dirname(mine), os.path.dirname(theirs)
    return mine, theirs


def disk_of(path: str) -> str:
    """A name that two machines or containers give to a path only if it is the same file for both."""
    return next((name for folder, name in _mounts() if is_within(path, folder)), "")


@functools.cache
def _mounts() -> list[tuple[str, str]]:
    """Each mount point with a name for what is mounted there, innermost first. Only Linux has several such nodes."""
    mounts = {}
    with suppress(OSError, ValueError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
            (_, _, device, root, folder, *_), (kind, source, *_) = (half.split(" ") for half in line.split(" - ", 1))
            name = f"{source} {root}" if kind.startswith(_OVER_A_NETWORK) else f"{machine} {device} {root}"
            mounts[folder.replace(r"\040", " ")] = name
    return sorted(mounts.items(), reverse=True)
