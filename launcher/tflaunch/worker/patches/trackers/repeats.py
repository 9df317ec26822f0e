"""Telling a value that an earlier attempt has recorded from a new one. No tracker can take a value back.

A checkpoint holds the time of each metric's last value. What the tracker has from after that time is about to be
reported again, in the same order, and each of those entries stands for one report.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

TOLERANCE = 1e-4  # another number of workers rounds differently


class Entry(NamedTuple):
    time: float
    step: int | None  # None where the tracker counts the steps
    value: float | None  # None for all but numbers


class Repeats:
    """Entries from `since` on count whatever their value, such as a duration: the same code has made them.

    Older ones are from before the user's `restart`, or from a run that the script has opened by its id. They count
    only if their value is the same.
    """

    def __init__(self, since: float) -> None:
        self._since = since
        self._marks: dict[str, float] = {}
        self._floors: dict[str, float] = {}
        self._earlier: dict[str, list[Entry]] = {}
        self._pools: dict[str, _Pool] = {}

    def mark(self) -> dict[str, float]:
        return dict(self._marks)

    def resume(self, marks: Mapping[str, float]) -> None:
        self._floors.update(marks)
        self._marks.update(marks)
        for metric in marks:
            self.rewind(metric)

    def rewind(self, metric: str) -> None:
        """Expect again all that the tracker has of it from after the checkpoint."""
        self._pools.pop(metric, None)

    def is_repeat(self, metric: str, new: Entry, earlier: Callable[[], Iterable[Entry]]) -> bool:
        """Account for a report."""
        old = self.match(metric, new, earlier)
        self.move(metric, (old or new).time)
        return old is not None

    def match(self, metric: str, new: Entry, earlier: Callable[[], Iterable[Entry]]) -> Entry | None:
        """Use up the entry that a report repeats. `earlier` is asked once, for what the tracker holds of this metric."""
        if metric not in self._earlier:
            self._earlier[metric] = sorted(earlier(), key=lambda entry: (entry.time, entry.step or 0))
        if metric not in self._pools:
            floor = self._floors.get(metric, -math.inf)
            self._pools[metric] = _Pool(entry for entry in self._earlier[metric] if entry.time > floor)
        return self._pools[metric].take(new.step, lambda entry: entry.time >= self._since or _agree(entry, new))

    def move(self, metric: str, time: float) -> None:
        """Note the time under which the tracker keeps the metric's last value."""
        self._marks[metric] = time


class _Pool:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._in_order = deque(entries)
        self._by_step: dict[int | None, deque[Entry]] = {}
        for entry in self._in_order:
            self._by_step.setdefault(entry.step, deque()).append(entry)
        self._taken: set[int] = set()

    def take(self, step: int | None, counts: Callable[[Entry], bool]) -> Entry | None:
        entries = self._in_order if step is None else self._by_step.get(step, deque())
        while entries and id(entries[0]) in self._taken:
            entries.popleft()
        found = next((entry for entry in entries if id(entry) not in self._taken and counts(entry)), None)
        if found:
            self._taken.add(id(found))
        return found


def _agree(old: Entry, new: Entry) -> bool:
    if old.value is None or new.value is None:
        return old.value is new.value
    return math.isclose(old.value, new.value, rel_tol=TOLERANCE) or (math.isnan(old.value) and math.isnan(new.value))
