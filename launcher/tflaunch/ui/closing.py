"""The summary that ends a watched run."""

from pathlib import Path

from rich.text import Text

from tflaunch.store.summary import Summary
from tflaunch.ui import describe
from tflaunch.ui.layout import fields, pack


def closing_lines(summary: Summary, run_dir: Path, notes: list[str]) -> list[Text]:
    facts = {
        "metrics": pack(describe.metrics(summary), 56),
        "steps": [describe.steps(summary)] if summary.step or not summary.raw else [],
        "time": [describe.elapsed(summary, summary.updated)],
        "restarts": [str(summary.restarts)],
        "speed": describe.speed_advice(summary),
        "notes": notes,
        "run folder": [str(run_dir)],
        "logs": [str(run_dir / "logs")],
        "files": summary.files,
        "continue": describe.restart_command(summary),
    }
    return [describe.outcome(summary), *fields(facts)]
