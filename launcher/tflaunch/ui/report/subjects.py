"""The runs and sweeps that a report is about."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tflaunch.runs import following
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.sweep import record, results
from tflaunch.ui.report.history import History, read_history

_PALETTE = ("#2f7ed8", "#e8830c", "#1fa37a", "#c9539b", "#8468d9", "#a39410", "#20a6c2", "#a8674a")
_GOLDEN_ANGLE = 0.381966  # of a turn: each new hue falls in the widest gap


def colour(index: int) -> str:
    if index < len(_PALETTE):
        return _PALETTE[index]
    channels = colorsys.hls_to_rgb(index * _GOLDEN_ANGLE % 1, 0.42 + 0.08 * (index % 3), 0.55)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


@dataclass
class ReportedRun:
    paths: RunPaths
    summary: Summary
    index: int
    settings: str = ""  # of a sweep's point

    @property
    def name(self) -> str:
        return self.paths.root.name

    @property
    def label(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name

    @property
    def colour(self) -> str:
        return colour(self.index)

    @cached_property
    def history(self) -> History:
        return read_history(self.paths.journal)


@dataclass
class Selection:
    names: list[str]
    runs: list[ReportedRun]
    sweeps: list[results.Results]


def select(names: Sequence[str]) -> Selection:
    names = list(dict.fromkeys(names)) or [runs.find(None).root.name]
    found: dict[RunPaths, str] = {}
    sweeps = []
    for name in names:
        is_run = runs.named(name).journal.is_file()
        if not is_run and (sweep := record.load(name)):
            sweeps.append(results.gather(sweep))
            found |= {sweep.run(point): point.label for point in sweep.started()}
        else:
            found.setdefault(runs.find(name, (sweep.name for sweep in record.all_sweeps())), "")
    chosen = [ReportedRun(paths, following.summarize(paths), index, found[paths]) for index, paths in enumerate(found)]
    return Selection(names, chosen, sweeps)
