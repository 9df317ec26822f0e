"""Telling state that has blown up from state that is meant to be infinite or NaN, such as a mask or `best = inf`.

What was finite, both at the start and in the last good checkpoint, may not stop being so. Values are counted and not
compared by place, so that a list may grow or shift.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tflaunch.worker.core.packing import Packed, Variables
from tflaunch.worker.core.variables import as_array

CHUNK = 2**20
_MAPPINGS = ("dict", "OrderedDict", "Counter")


class Count(NamedTuple):
    name: str
    size: int
    spoilt: int  # the values that are NaN or infinite
    allowed: int  # as many as may be, where nothing earlier is known of it


Census = dict[str, Count]


def census(variables: Variables, arrays: list[Any], plain: Packed = None, *, skipped: Sequence[str] = ()) -> Census:
    """Count the values of packed variables, but for the groups `skipped`, and those of a packed dict."""
    found = {}
    for group, members in variables.items():
        for place, (name, index) in enumerate([] if group in skipped else members):
            size, nans, infinities = _count(arrays[index])
            # A mask is made infinite, but no variable is made NaN, and an optimizer begins with zeros.
            allowed = 0 if group == "optimizer" else infinities
            found[f"{group}/{place}"] = Count(f"{name} ({group})", size, nans + infinities, allowed)
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for name, value in _leaves(plain, arrays, ""):
        size, nans, infinities = _count(value)
        totals[name][0] += size
        totals[name][1] += nans + infinities
    return found | {name: Count(name, size, spoilt, spoilt) for name, (size, spoilt) in totals.items()}


def first_spoilt(now: Census, start: Census, last_good: Census) -> str | None:
    for key, count in now.items():
        allowed = count.allowed
        if before := last_good.get(key) or start.get(key):
            allowed = max(before.spoilt, start.get(key, before).spoilt) + max(0, count.size - before.size)
        if count.spoilt > allowed:
            return count.name
    return None


def _count(value: Any) -> tuple[int, int, int]:
    """All values, the NaNs, and the infinities."""
    if isinstance(value, float):
        return 1, math.isnan(value), math.isinf(value)
    if isinstance(value, int):
        return 1, 0, 0
    flat = as_array(value).reshape(-1)
    nans = spoilt = 0
    if "float" in flat.dtype.name or flat.dtype.kind == "c":  # NumPy gives bfloat16 no kind of its own
        for start in range(0, flat.size, CHUNK):
            part = flat[start : start + CHUNK]
            if missing := part.size - int(np.count_nonzero(np.isfinite(part))):
                spoilt, nans = spoilt + missing, nans + int(np.count_nonzero(np.isnan(part)))
    return flat.size, nans, spoilt - nans


def _leaves(tree: Any, arrays: list[Any], name: str) -> Iterator[tuple[str, Any]]:
    """The numbers and arrays of a packed value, each with the keys that lead to it."""
    if isinstance(tree, int | float):
        yield name, tree
    elif isinstance(tree, list):
        for item in tree:
            yield from _leaves(item, arrays, name)
    elif isinstance(tree, dict):
        ((kind, content),) = tree.items()
        if kind in ("array", "scalar", "tensor"):
            yield name, arrays[content]
        elif kind in _MAPPINGS:
            for key, item in content:
                yield from _leaves(item, arrays, f"{name}[{key!r}]" if name else key)
        elif kind != "generator":
            yield from _leaves(content, arrays, name)
