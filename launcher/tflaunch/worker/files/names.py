"""What a path stands for, and whether the clock or the worker has named it."""

import os
import re
from typing import Any

CLOCK = re.compile(r"[0-9](?:[_.:T -]?[0-9]){5,}")  # a date or a time in a name

_NUMBER = re.compile(r"[0-9]+")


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
