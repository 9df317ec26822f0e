"""A run's facts as tables: for `status`, for `ls`, and at the end of a watched run."""

import time
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from tflaunch.store import arguments
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.ui import describe, starts
from tflaunch.ui.layout import columns, fields, pack
from tflaunch.ui.printer import Printer
from tflaunch.ui.workers import worker_lines

_WORKER_LINES = 17
_FAILURES = 5
_SHARING = 6
_LEAST_NEEDED = ("time", "restarts", "workers", "started")  # columns of `ls` that give way on a narrow screen


def print_status(summary: Summary) -> None:
    now, printer = time.time(), Printer()
    width = printer.size()[0]
    facts = {
        "script": [_command(summary)],
        "progress": [", ".join(describe.progress(summary))],
        "metrics": pack(describe.metrics(summary), width - 14),
        "time": [f"{describe.elapsed(summary, now)}, started {describe.ago(summary.created, now)}"],
        "checkpoint": [describe.checkpoint(summary, now)],
        **{name: pack(phrases, width - 14, " ") for name, phrases in starts.latest(summary).items()},
        "devices": describe.device_lines(summary),
        "sharing": [describe.sharing(shared) for shared in summary.sharing[-_SHARING:]],
        "restarts": [str(summary.restarts)],
        "failures": [f"attempt {failure.attempt}: {failure.message}" for failure in summary.failures[-_FAILURES:]],
        "notes": summary.notices,
        "run folder": [summary.dir],
        "files": summary.files,
        "continue": describe.restart_command(summary),
    }
    workers = worker_lines(summary.workers, width, _WORKER_LINES)
    printer.print([describe.outcome(summary), *fields(facts), *([Text(), *workers] if workers else [])])


def closing_lines(summary: Summary, run_dir: Path, notes: list[str]) -> list[Text]:
    facts = {
        "metrics": pack(describe.metrics(summary), 56),
        "steps": [describe.steps(summary)] if summary.step or not summary.raw else [],
        "time": [describe.elapsed(summary, summary.updated)],
        "restarts": [str(summary.restarts)],
        "devices": [describe.devices(summary.workers)] if any(one.device == "GPU" for one in summary.workers) else [],
        "speed": describe.speed_advice(summary),
        "notes": notes,
        "run folder": [str(run_dir)],
        "logs": [str(run_dir / "logs")],
        "files": summary.files,
        "continue": describe.restart_command(summary),
    }
    return [describe.outcome(summary), *fields(facts)]


def print_runs(summaries: Sequence[Summary]) -> None:
    """A row for each run, and under it the command and the last metrics."""
    now, printer = time.time(), Printer()
    if not summaries:
        printer.print([Text("No runs yet. Start one with: tflaunch up --workers 2 SCRIPT")])
        return
    cells: dict[str, list[str | Text]] = {
        "name": [summary.name for summary in summaries],
        "state": [describe.state(summary.state) for summary in summaries],
        "workers": [str(len(summary.workers) or "-") for summary in summaries],
        "step": [describe.steps(summary) for summary in summaries],
        "restarts": [str(summary.restarts) for summary in summaries],
        "time": [describe.elapsed(summary, now) for summary in summaries],
        "started": [describe.ago(summary.created, now) for summary in summaries],
    }
    width = printer.size()[0]
    has_restarts = any(summary.restarts for summary in summaries)
    for name in sorted(_LEAST_NEEDED, key=lambda name: has_restarts or name != "restarts"):
        if sum(max(map(len, [title, *column])) + 2 for title, column in cells.items()) - 2 > width:
            del cells[name]
    header, *rows = columns([*cells], [*zip(*cells.values(), strict=True)], ("workers", "step", "restarts", "time"))
    lines = [header]
    for summary, row in zip(summaries, rows, strict=True):
        lines += [row, *(Text(f"  {line}", style="dim") for line in _details(summary, width - 2))]
    printer.print(lines)


def _details(summary: Summary, width: int) -> list[str]:
    """One line if both fit. A long command loses its middle, as a sweep's points differ at the end."""
    command = _command(summary)
    if cell_len(command) > width:
        end = set_cell_size(command[::-1], width // 2)[::-1]
        command = f"{set_cell_size(command, width - width // 2 - 1)}…{end}"
    metrics = sorted(describe.metrics(summary), key=lambda metric: not metric.startswith(("loss=", "val_loss=")))
    packed = pack(metrics, width - 3)
    return pack([command, *(first + "  …" * (len(packed) > 1) for first in packed[:1])], width, "    ")


def _command(summary: Summary) -> str:
    return describe.one_line(arguments.command_line(summary.script, arguments.shown(RunPaths(Path(summary.dir)))))
