"""What `sweep` prints."""

import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from rich.text import Text

from tflaunch.store.summary import Summary
from tflaunch.sweep import exports, results
from tflaunch.sweep.grid import Point
from tflaunch.sweep.planning import SweepPlan
from tflaunch.sweep.results import Results, Row
from tflaunch.text import duration, plural
from tflaunch.ui import describe
from tflaunch.ui.layout import columns, fields
from tflaunch.ui.printer import Printer
from tflaunch.wire.events import Event

MAX_METRICS = 6
TERMINAL_INTERVAL = 0.5
PLAIN_INTERVAL = 30.0


def rate(samples_per_second: float | None) -> str:
    if not samples_per_second:
        return "-"
    return f"{samples_per_second:,.0f}" if samples_per_second >= 100 else f"{samples_per_second:.3g}"


def _first_cells(row: Row) -> list[str]:
    return [row.run, *(value for _, value in row.point.choices), row.state]


def table(outcome: Results) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, for the terminal and for the report."""
    comparison = outcome.compare()
    speedups = comparison.speedups if comparison else {}
    # Where not all fit, a result on held-out data says more than one on the training set.
    metrics = sorted(outcome.metric_names, key=lambda name: not name.startswith(("test_", "val_")))[:MAX_METRICS]
    header = ["run", *(axis.name for axis in outcome.sweep.axes), "state", "time", "samples/s", "speed-up", *metrics]
    rows = [
        [
            *_first_cells(row),
            "-" if row.seconds is None else duration(row.seconds),
            rate(row.samples_per_second),
            f"{speedups[row.point.number]:.2f}x" if row.point.number in speedups else "-",
            *(describe.number(row.metrics[name]) if name in row.metrics else "-" for name in metrics),
        ]
        for row in outcome.rows
    ]
    return header, rows


def findings(outcome: Results) -> dict[str, list[str]]:
    found = {}
    if comparison := outcome.compare():
        best, counted = comparison.fastest, comparison.measure == "samples_per_second"
        figure = f"{rate(best.samples_per_second)} samples/s" if counted else duration(best.seconds or 0)
        measure = "samples per second of training" if counted else "whole time, start-up included"
        so_far = " so far" * (outcome.state in ("running", "stopped"))
        found["fastest"] = [f"{best.point.label} ({best.run}), {figure}{so_far}"]
        found["speed-up"] = [f"by {measure}, against {comparison.baseline.point.label}"]
    found["failed"] = [f"{row.run}: {row.cause}" for row in outcome.rows if row.state == "failed"]
    found["warnings"] = [f"{row.run}: {warning}" for row in outcome.rows for warning in row.warnings]
    return found


def print_plan(plan: SweepPlan, *, as_json: bool) -> None:
    sweep, outcome = plan.sweep, results.gather(plan.sweep)
    if as_json:
        Printer().write(exports.as_json(outcome))
        return
    commands = (shlex.join([sweep.script, *plan.config(row.point).args]) for row in outcome.rows)
    rows = [[*_first_cells(row), next(commands), "; ".join(row.warnings)] for row in outcome.rows]
    header = ["run", *(axis.name for axis in sweep.axes), "state", "command", ""]
    lines = [f"{sweep.name}: {plural(len(rows), 'point')}. Nothing is started.", *filter(None, [plan.note])]
    Printer().print([*(Text(describe.one_line(line)) for line in lines), *columns(header, rows)])


class SweepView:
    """A line or two for each point. The script's own output stays in the logs."""

    def __init__(self, plan: SweepPlan, *, to_stderr: bool) -> None:
        with redirect_stdout(sys.stderr if to_stderr else sys.stdout):
            self._printer = Printer()
        self._sweep, self._count = plan.sweep, len(plan.sweep.points)
        self._due = 0.0
        self._interval = TERMINAL_INTERVAL if self._printer.terminal else PLAIN_INTERVAL
        self._erase = "\r\x1b[K" if self._printer.terminal else ""
        if plan.note:
            self._say(plan.note)
        verb = "continuing" if plan.continues else "starting"
        self._say(f"{verb} the sweep {plan.sweep.name}: {plural(self._count, 'point')}, seed {plan.sweep.seed}")

    def begin(self, point: Point, action: str) -> None:
        self._say(f"[{point.number}/{self._count}] {action} {self._sweep.run(point).root.name}: {point.label}")
        if warning := self._sweep.warning(point):
            self._say(f"warning: this point {warning}")
        self._due = time.monotonic() + self._interval

    def update(self, summary: Summary, events: list[Event]) -> None:
        for event in events:
            if event["type"] == "failure" or event["type"] == "notice":
                self._say(event["message"])
        if time.monotonic() < self._due or summary.ended:
            return
        self._due = time.monotonic() + self._interval
        status = ", ".join([summary.state, *describe.progress(summary), *describe.metrics(summary)[:2]])
        if self._printer.terminal:
            line = Text(f"  {status}")
            line.truncate(self._printer.size()[0] - 1)
            self._printer.write(self._erase + line.plain)
        else:
            self._say(f"{summary.name} {status}")

    def end(self, row: Row) -> None:
        speed = f", {rate(row.samples_per_second)} samples/s" if row.samples_per_second else ""
        self._say(f"[{row.point.number}/{self._count}] {row.state} after {duration(row.seconds or 0)}{speed}")

    def close(self, outcome: Results, files: Sequence[Path], *, new: bool) -> None:
        header, rows = table(outcome)
        header = [describe.one_line(name) for name in header]
        state = len(outcome.sweep.axes) + 1
        styled: list[list[str | Text]] = [[*row[:state], describe.state(row[state]), *row[state + 1 :]] for row in rows]
        retype = "type the same command again" + " without --new" * new
        again = {"stopped": retype, "failed": f"{retype} to retry the failed points"}
        facts = {
            **findings(outcome),
            "files": [str(path) for path in files],
            "report": [f"tflaunch report {outcome.sweep.name}"],
            "continue": [again[outcome.state]] if outcome.state in again else [],
        }
        lines = columns(header, styled, right=header[1:state] + header[state + 1 :])
        self._printer.print([Text(), *lines, Text(), *fields(facts)])

    def _say(self, message: str) -> None:
        self._printer.write(f"{self._erase}tflaunch: {describe.one_line(message)}\n")
