"""What a sweep's points have measured, read from their runs, and how they compare."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch import text
from tflaunch.runs import following
from tflaunch.store.summary import ENDED, Summary
from tflaunch.supervisor.policy.decision import FILES_LOST
from tflaunch.sweep import record
from tflaunch.sweep.grid import Point
from tflaunch.sweep.record import Sweep

LAST_OUTPUT = 4096  # bytes of the chief's log in which a printed result is looked for
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

_PRINTED = re.compile(rf"([A-Za-z_][A-Za-z0-9_./-]*)=({NUMBER}|nan|-?inf)")


@dataclass
class Row:
    point: Point
    run: str
    state: str = "pending"
    workers: int | None = None
    seconds: float | None = None
    training_seconds: float | None = None
    samples_per_second: float | None = None
    restarts: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    cause: str = ""
    warnings: list[str] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)  # of its latest attempt

    def follow(self, summary: Summary) -> None:
        """Take the figures of a run that goes on. One that has ended is on its way to another host."""
        self.state = "recovering" if summary.ended else summary.state
        self.metrics, self.hosts = dict(summary.metrics), _hosts(summary)

    @property
    def is_live(self) -> bool:
        return self.state not in ("pending", *ENDED)


@dataclass
class Comparison:
    """Among the points that succeeded."""

    measure: str  # samples_per_second, or seconds where a point has not counted its samples
    baseline: Row
    fastest: Row
    speedups: dict[int, float]  # by point


@dataclass
class Results:
    sweep: Sweep
    rows: list[Row]

    @property
    def state(self) -> str:
        states = {row.state for row in self.rows}
        if any(row.is_live for row in self.rows):
            return "running"
        return "stopped" if states & {"pending", "stopped"} else "failed" if "failed" in states else "succeeded"

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.metrics))

    def scores(self, metric: str) -> list[tuple[Row, float]]:
        """Of the points that succeeded with a finite value."""
        found = ((row, row.metrics.get(metric)) for row in self.rows if row.state == "succeeded")
        return [(row, score) for row, score in found if score is not None]

    def winner(self) -> Row | None:
        """By `--best`. Of equals, the first."""
        if not self.sweep.best or not (scores := self.scores(self.sweep.best[0])):
            return None
        return (min if self.sweep.best[1] == "min" else max)(scores, key=lambda pair: pair[1])[0]

    def unknown_metric(self) -> str | None:
        """Why `--best` can name no winner, if none of the points that succeeded has its metric."""
        done = Results(self.sweep, [row for row in self.rows if row.state == "succeeded"])
        if not self.sweep.best or not done.rows or self.sweep.best[0] in (names := done.metric_names):
            return None
        known = f"They have {', '.join(names[:20])}" if names else "They have no metrics: print one as NAME=NUMBER"
        return f"--best: no point has reported {self.sweep.best[0]}. {known}. Finished points are kept"

    def folder(self, row: Row) -> Path:
        """Where a point's files are: those of its working folder if it has kept any, or else its TFLAUNCH_RUN_DIR."""
        paths = self.sweep.run(row.point)
        return paths.outputs if any(paths.outputs.glob("*")) else paths.root

    def compare(self) -> Comparison | None:
        done = [row for row in self.rows if row.state == "succeeded" and row.seconds]
        if not done:
            return None
        counted = all(row.samples_per_second for row in done)
        speeds = [(row.samples_per_second or 0) if counted else 1 / (row.seconds or 1) for row in done]
        speedups = {row.point.number: speed / speeds[0] for row, speed in zip(done, speeds, strict=True)}
        fastest = done[speeds.index(max(speeds))]
        return Comparison("samples_per_second" if counted else "seconds", done[0], fastest, speedups)


def gather(sweep: Sweep) -> Results:
    return Results(sweep, [row(sweep, point) for point in sweep.points])


def row(sweep: Sweep, point: Point) -> Row:
    paths, asked = sweep.run(point), point.count("workers")
    warnings = [warning] if (warning := sweep.warning(point)) else []
    if not record.has_started(paths):
        return Row(point, paths.root.name, workers=asked, warnings=warnings)
    summary = following.summarize(paths)
    if asked and summary.workers and len(summary.workers) != asked:
        warnings.append(f"ran on {text.plural(len(summary.workers), 'worker')} in place of {asked}")
    if summary.restarts and summary.state == "succeeded":
        warnings.append(f"its time includes {text.plural(summary.restarts, 'restart')}")
    warnings += [notice for notice in summary.notices if notice.endswith(FILES_LOST)]
    printed = _printed(paths.worker_log(summary.attempt, 0)) if summary.state == "succeeded" else {}
    return Row(
        point,
        paths.root.name,
        summary.state,
        workers=asked or len(summary.workers) or None,
        seconds=round(summary.elapsed, 3),
        training_seconds=summary.training_time or None,
        samples_per_second=summary.samples_per_second,
        restarts=summary.restarts,
        metrics=summary.metrics | {key: value for key, value in printed.items() if key not in sweep.variables},
        cause=_cause(summary),
        warnings=warnings,
        hosts=_hosts(summary),
    )


def _hosts(summary: Summary) -> list[str]:
    return list(dict.fromkeys(worker.host for worker in summary.workers))


def _cause(summary: Summary) -> str:
    if summary.state != "failed":
        return ""
    last = [failure.message for failure in summary.failures[-1:] if failure.attempt == summary.attempt]
    return last[0] if last else summary.message


def _printed(log: Path) -> dict[str, float | None]:
    """Lines such as `test_accuracy=0.91` at the end of the output: `fit` knows nothing of a final evaluation."""
    lines: list[str] = []
    with suppress(OSError), open(log, "rb") as file:
        start = file.seek(max(0, os.fstat(file.fileno()).st_size - LAST_OUTPUT))
        lines = file.read().decode(errors="replace").splitlines()[bool(start) :]
    matches = filter(None, (_PRINTED.fullmatch(line.strip()) for line in lines))
    return {match[1]: float(match[2]) if math.isfinite(float(match[2])) else None for match in matches}
