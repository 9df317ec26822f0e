"""A sweep's plan and its results, for the terminal and the report."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.text import Text

from tflaunch.backends.kubernetes import manifests
from tflaunch.errors import UsageError
from tflaunch.store import stored
from tflaunch.sweep import exports, results
from tflaunch.sweep.planning import SweepPlan
from tflaunch.sweep.results import Results, Row
from tflaunch.text import duration, plural
from tflaunch.ui import describe
from tflaunch.ui.layout import columns, fields
from tflaunch.ui.printer import Printer
from tflaunch.wire import targets

MAX_METRICS = 6


def rate(samples_per_second: float | None) -> str:
    if not samples_per_second:
        return "-"
    return f"{samples_per_second:,.0f}" if samples_per_second >= 100 else f"{samples_per_second:.3g}"


def _first_cells(row: Row) -> list[str]:
    return [row.run, *(value for _, value in row.point.choices), row.state]


def shown_metrics(outcome: Results) -> list[str]:
    """Where not all fit, a result on held-out data says more than one on the training set."""
    chosen = outcome.sweep.best[0] if outcome.sweep.best else None
    names = sorted(outcome.metric_names, key=lambda name: (name != chosen, not name.startswith(("test_", "val_"))))
    return names[:MAX_METRICS]


def table(outcome: Results) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, for the terminal and for the report."""
    comparison = outcome.compare()
    speedups = comparison.speedups if comparison else {}
    metrics = shown_metrics(outcome)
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
    so_far = " so far" * (outcome.state in ("running", "stopped"))
    found = _on_best(outcome, so_far)
    if comparison := outcome.compare():
        best, counted = comparison.fastest, comparison.measure == "samples_per_second"
        figure = f"{rate(best.samples_per_second)} samples/s" if counted else duration(best.seconds or 0)
        measure = "samples per second of training" if counted else "whole time, start-up included"
        found["fastest"] = [f"{best.point.label} ({best.run}), {figure}{so_far}"]
        found["speed-up"] = [f"by {measure}, against {comparison.baseline.point.label}"]
        if (at_once := outcome.sweep.parallel) > 1:
            found["timings"] = [f"shared: up to {at_once} points ran at a time, so their speeds do not compare"]
    found["failed"] = [f"{row.run}: {row.cause}" for row in outcome.rows if row.state == "failed"]
    found["warnings"] = [f"{row.run}: {warning}" for row in outcome.rows for warning in row.warnings]
    return found


def _on_best(outcome: Results, so_far: str) -> dict[str, list[str]]:
    if not outcome.sweep.best:
        return {}
    metric, direction = outcome.sweep.best
    if not (winner := outcome.winner()):
        return {"best": [f"none, since no point has succeeded with a finite {metric}"]}
    figure = f"the {'lowest' if direction == 'min' else 'highest'} {metric}, {describe.number(winner.metrics[metric])}"
    places = [str(outcome.folder(winner))]
    with suppress(UsageError):
        config = stored.config(outcome.sweep.run(winner.point))
        if config.scheduler == "kubernetes":
            places = [f"{manifests.volume_folder(config)} on the volume holds its checkpoints"]
        elif not (config.own_folder or config.has_remote_hosts):
            places.append("It also wrote in the project folder, where later points may have replaced its files")
    return {"best": [f"{winner.point.label} ({winner.run}), with {figure}{so_far}"], "its files": places}


def print_plan(plan: SweepPlan, *, as_json: bool) -> None:
    sweep, outcome = plan.sweep, results.gather(plan.sweep)
    if as_json:
        Printer().write(exports.as_json(outcome))
        return
    commands = (shlex.join([*targets.words(sweep.script), *plan.config(row.point).args]) for row in outcome.rows)
    rows = [[*_first_cells(row), next(commands), "; ".join(row.warnings)] for row in outcome.rows]
    header = ["run", *(axis.name for axis in sweep.axes), "state", "command", ""]
    lines = [f"{sweep.name}: {plural(len(rows), 'point')}. Nothing is started.", *filter(None, [plan.note])]
    Printer().print([*(Text(describe.one_line(line)) for line in lines), *columns(header, rows)])


def closing_lines(outcome: Results, files: Sequence[Path], *, new: bool) -> list[Text]:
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
    return [Text(), *columns(header, styled, right=header[1:state] + header[state + 1 :]), Text(), *fields(facts)]
