"""A figure is a ratio of two things measured in turn, with its median and range over the repeats."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Figure:
    measure: str
    against: str
    unit: str
    ours: list[float]
    theirs: list[float]
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def is_met(self) -> bool | None:
        if self.at_most is None and self.at_least is None:
            return None
        return (self.at_least or 0) <= statistics.median(self.ratios) <= (self.at_most or float("inf"))

    def as_json(self) -> dict[str, Any]:
        spread = {"median": statistics.median(self.ratios), "least": min(self.ratios), "most": max(self.ratios)}
        return {**asdict(self), **spread, "met": self.is_met}

    def as_row(self) -> list[str]:
        ours, theirs = (f"{float(f'{statistics.median(values):.3g}'):,g}" for values in (self.ours, self.theirs))
        ratio = f"{statistics.median(self.ratios):.3f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        target = f"{self.at_most} or less" if self.at_most else f"{self.at_least} or more" if self.at_least else ""
        verdict = {True: ": met", False: ": **missed**", None: ""}[self.is_met]
        return [self.measure, self.against, f"{ours} / {theirs} {self.unit}", ratio, target + verdict]


def interleave(repeats: int, measures: Mapping[str, Callable[[], Any]]) -> dict[str, list[Any]]:
    """The order turns round each time, so that a drift in the machine's speed favours nobody."""
    results: dict[str, list[Any]] = {name: [] for name in measures}
    for repeat in range(repeats):
        for name in list(measures)[:: -1 if repeat % 2 else 1]:
            results[name].append(measures[name]())
    return results


def table(figures: Sequence[Figure]) -> str:
    rows = [["Measure", "Against", "Medians", "Ratio (range)", "Target"], ["---"] * 5, *map(Figure.as_row, figures)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
