"""What `sweep` shows while it runs."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from rich.text import Text

from tflaunch.config.run import HostConfig
from tflaunch.store.summary import Summary
from tflaunch.sweep.grid import Point
from tflaunch.sweep.planning import SweepPlan
from tflaunch.sweep.results import Results, Row
from tflaunch.text import duration, plural
from tflaunch.ui import describe, sweeps
from tflaunch.ui.layout import columns
from tflaunch.ui.printer import Printer
from tflaunch.ui.screens import LiveScreen, Screen
from tflaunch.wire.events import Event

PLAIN_INTERVAL = 30.0
LIVE_METRICS = 2


def live_lines(outcome: Results, live: dict[int, Summary], width: int, height: int, now: float) -> list[Text]:
    """One table of the points. Where not all fit, it has those that run, and those nearest to them."""
    counts = Counter("running" if row.is_live else row.state for row in outcome.rows)
    title = f"{outcome.sweep.name}: " + ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items()))
    if winner := outcome.winner():
        title += f". Best so far: {winner.run}"
    front = max(live, default=1)
    nearest = sorted(outcome.rows, key=lambda row: (not row.is_live, abs(row.point.number - front)))
    rows = sorted(nearest[: max(1, height - 4)], key=lambda row: row.point.number)
    metrics = sweeps.shown_metrics(Results(outcome.sweep, rows))[:LIVE_METRICS]
    names = ["run", *(axis.name for axis in outcome.sweep.axes), "state", "where", "step", "time", *metrics]
    cells = [_cells(row, live.get(row.point.number), metrics, now) for row in rows]
    lines = [Text(describe.one_line(title), "bold"), *columns(list(map(describe.one_line, names)), cells)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines[: max(1, height - 1)]


def _cells(row: Row, summary: Summary | None, metrics: list[str], now: float) -> list[str | Text]:
    spent = "" if row.seconds is None else duration(row.seconds)
    return [
        row.run,
        *(value for _, value in row.point.choices),
        describe.state(row.state),
        ",".join(row.hosts),
        describe.steps(summary) if summary else "",
        describe.elapsed(summary, now) if summary else spent,
        *(describe.number(row.metrics[name]) if name in row.metrics else "" for name in metrics),
    ]


class SweepView:
    """A line or two for each point, above the table on a terminal. The script's own output stays in the logs."""

    def __init__(self, plan: SweepPlan, *, to_stderr: bool) -> None:
        with redirect_stdout(sys.stderr if to_stderr else sys.stdout):
            self._printer = Printer()
        self._screen = LiveScreen(self._printer) if self._printer.terminal else Screen(self._printer)
        self._sweep, self._count = plan.sweep, len(plan.sweep.points)
        self._live: dict[int, Summary] = {}
        self._due: dict[int, float] = {}
        self._has_checked_metric = False
        if plan.note:
            self.say(plan.note)
        verb = "continuing" if plan.continues else "starting"
        self.say(f"{verb} the sweep {plan.sweep.name}: {plural(self._count, 'point')}, seed {plan.sweep.seed}")

    def say(self, message: str) -> None:
        self._screen.say(describe.one_line(message))
        self._screen.flush()

    def begin(self, point: Point, action: str, hosts: list[HostConfig] | None) -> None:
        where = f" on {', '.join(host.name for host in hosts)}" if hosts and not hosts[0].is_local else ""
        self.say(f"[{point.number}/{self._count}] {action} {self._sweep.run(point).root.name}{where}: {point.label}")
        if warning := self._sweep.warning(point):
            self.say(f"warning: this point {warning}")
        self._due[point.number] = time.monotonic() + PLAIN_INTERVAL

    def update(self, point: Point, summary: Summary, events: list[Event]) -> None:
        self._live[point.number] = summary
        for event in events:
            if event["type"] == "failure" or event["type"] == "notice":
                self.say(f"{summary.name}: " * (self._sweep.parallel > 1) + event["message"])
        if not (self._printer.terminal or summary.ended) and time.monotonic() >= self._due.get(point.number, 0):
            self._due[point.number] = time.monotonic() + PLAIN_INTERVAL
            status = [summary.state, *describe.progress(summary), *describe.metrics(summary)[:LIVE_METRICS]]
            self.say(f"{summary.name} {', '.join(status)}")

    def end(self, row: Row, outcome: Results) -> None:
        del self._live[row.point.number]
        speed = f", {sweeps.rate(row.samples_per_second)} samples/s" if row.samples_per_second else ""
        self.say(f"[{row.point.number}/{self._count}] {row.state} after {duration(row.seconds or 0)}{speed}")
        if row.state == "succeeded" and not self._has_checked_metric:
            self._has_checked_metric = True
            if problem := outcome.unknown_metric():
                self.say(f"warning: {problem}")

    def refresh(self, outcome: Results) -> None:
        self._screen.show(lambda width, height: live_lines(outcome, self._live, width, height, time.time()))

    def clear(self) -> None:
        self._screen.clear()

    def close(self, outcome: Results, files: Sequence[Path], *, new: bool) -> None:
        self._printer.print(sweeps.closing_lines(outcome, files, new=new))
