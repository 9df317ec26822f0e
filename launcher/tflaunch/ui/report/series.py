"""A curve of any length in a bounded number of points."""

import math
from dataclasses import dataclass

MAX_POINTS = 240
LARGEST = 1e300  # so that the difference of two values is finite too

Point = tuple[float, float | None]  # None stands for NaN or infinity


@dataclass(slots=True)
class _Bucket:
    end: float  # the largest x
    x: float
    y: float | None
    count: int

    def absorb(self, end: float, x: float, y: float | None, count: int) -> None:
        self.end, self.count = end, self.count + count
        share = count / self.count
        self.x += (x - self.x) * share
        self.y = None if y is None or self.y is None else self.y + (y - self.y) * share


class Series:
    """When it is full, neighbours are merged into their mean. A value that is not finite is never averaged away."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._stride = 1
        self._latest: Point | None = None

    def add(self, x: float, y: float | None) -> None:
        y = max(-LARGEST, min(LARGEST, y)) if y is not None and math.isfinite(y) else None
        if self._latest:
            self._keep(*self._latest)
        self._latest = x, y

    def _keep(self, x: float, y: float | None) -> None:
        if len(self._buckets) >= MAX_POINTS and self._buckets[-1].count >= self._stride:
            kept = self._buckets[::2]
            for first, second in zip(kept, self._buckets[1::2], strict=False):
                first.absorb(second.end, second.x, second.y, second.count)
            self._buckets, self._stride = kept, self._stride * 2
        if self._buckets and self._buckets[-1].count < self._stride:
            self._buckets[-1].absorb(x, x, y, 1)
        else:
            self._buckets.append(_Bucket(x, x, y, 1))

    def rewind(self, x: float) -> None:
        """Forget everything from `x` on, for it is being done again."""
        if self._latest and self._latest[0] >= x:
            self._latest = None
        while self._buckets and self._buckets[-1].end >= x:
            self._buckets.pop()

    @property
    def points(self) -> list[Point]:
        """The last is as it was given, since it is the one that readers compare with a final result."""
        return [*((bucket.x, bucket.y) for bucket in self._buckets), *filter(None, [self._latest])]
