"""What a path stands for, and whether the clock or the worker has named it."""

import os
import re
import time
from datetime import datetime, timezone
from itertools import permutations
from typing import Any

from tflaunch.worker.core.runtime import per_run, run

CLOCK = re.compile(r"[0-9](?:[_.:T -]?[0-9]){5,}")  # a date or a time in a name

_NUMBER = re.compile(r"[0-9]+")

formatted = per_run(set[str])  # what `strftime` has made of the present time


def local_path(path: Any) -> str | None:
    """The absolute path, or None for an open file, a URL or no name at all."""
    if not isinstance(path, str | bytes | os.PathLike) or "://" in (text := os.fsdecode(path)) or not text:
        return None
    # `abspath` would take "link/.." for the folder that holds the link.
    return os.path.realpath(text) if ".." in text.split(os.sep) else os.path.abspath(text)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def without_clock(path: str, like: str | None = None) -> str:
    """With a sign in place of each reading of this worker's clock. Other long numbers, such as an index, stay.

    Another worker's or attempt's path gets the signs where this worker's, `like`, has them.
    """
    if not CLOCK.search(path):
        return path
    are_now = iter([_is_now(match[0]) for match in CLOCK.finditer(like or path)])
    return CLOCK.sub(lambda match: "#" if next(are_now, False) else match[0], path)


def _is_now(text: str) -> bool:
    digits, times = "".join(_NUMBER.findall(text)), (run.began, time.time())
    dates = {datetime.fromtimestamp(one, zone).date() for one in times for zone in (None, timezone.utc)}
    forms = (f"{year}{date.month:02}{date.day:02}" for date in dates for year in (date.year, date.year % 100))
    other_forms = (f"{a:02}{b:02}{date.year}" for date in dates for a, b in permutations((date.month, date.day)))
    is_seconds = len(digits) >= 10 and times[0] - 1 <= int(digits[:10]) <= times[1] + 1
    return is_seconds or digits.startswith((*forms, *other_forms)) or any(text in stamp for stamp in list(formatted()))


def differ_by_the_clock(mine: str, theirs: str, workers: list[tuple[int, int]]) -> bool:
    """Whether two paths are one name at two times. `workers` pairs numbers that name a worker, which are no time."""
    if mine == theirs or without_clock(mine) != without_clock(theirs, like=mine):
        return False
    pairs = zip(map(int, _NUMBER.findall(mine)), map(int, _NUMBER.findall(theirs)), strict=False)
    return not any(pair in workers and pair[0] != pair[1] for pair in pairs)


def parting(mine: str, theirs: str) -> tuple[str, str]:
    """Two paths of equal depth, each without the end that they have in common."""
    while os.path.basename(mine) == os.path.basename(theirs) and mine != theirs:
        mine, theirs = os.path.dirname(mine), os.path.dirname(theirs)
    return mine, theirs
