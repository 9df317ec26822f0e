"""A sweep's results as JSON and as CSV."""

import csv
import io
import json
import os
import re
from pathlib import Path
from typing import Any

from tflaunch import text
from tflaunch.errors import UsageError
from tflaunch.store.files import write_atomically
from tflaunch.sweep.record import Sweep
from tflaunch.sweep.results import NUMBER, Comparison, Results, Row

FORMAT = 1

_FORMULA_SIGNS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_MEASURED = ("state", "seconds", "training_seconds", "samples_per_second", "speedup", "restarts")


def check_folder(output: Path) -> None:
    """Before hours of training, not after."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--output: cannot make the folder {output}: {error.strerror}.") from None
    if not os.access(output, os.W_OK):
        raise UsageError(f"--output: you cannot write to {output}.")


def destinations(sweep: Sweep, output: Path | None) -> tuple[Path, Path]:
    stem = output / sweep.name if output else sweep.folder / "results"
    return Path(f"{stem}.csv"), Path(f"{stem}.json")


def write(results: Results, files: tuple[Path, Path]) -> None:
    for path, content in zip(files, (as_csv(results), as_json(results)), strict=True):
        write_atomically(path, content.encode(), 0o666)


def as_json(results: Results) -> str:
    sweep, comparison, winner = results.sweep, results.compare(), results.winner()
    document = {
        "format": FORMAT,
        "name": sweep.name,
        "state": results.state,
        "script": sweep.script,
        "seed": sweep.seed,
        "machine_cores": sweep.cores,
        "compared_by": comparison and comparison.measure,
        "baseline": comparison and comparison.baseline.run,
        "fastest": comparison and comparison.fastest.run,
        "best": winner and winner.run,
        "best_by": sweep.best and ":".join(sweep.best),
        "best_dir": winner and str(results.folder(winner)),
        "parallel": sweep.parallel,
        "points": [_point(row, comparison) for row in results.rows],
    }
    return json.dumps(document, indent=2) + "\n"


def as_csv(results: Results) -> str:
    comparison, metrics = results.compare(), results.metric_names
    varied = [axis.key for axis in results.sweep.axes if axis.kind in ("env", "arg")]
    header = ["run", "workers", "cores", *varied, *_MEASURED, *(f"metric.{name}" for name in metrics)]
    lines: list[list[Any]] = [[*header, "cause", "warnings"]]
    for row in results.rows:
        cells = _point(row, comparison) | {axis.key: value for axis, value in row.point.choices if axis.key in varied}
        cells |= {f"metric.{name}": "nan" if value is None else value for name, value in row.metrics.items()}
        lines.append([*map(cells.get, header), row.cause, ". ".join(row.warnings)])
    out = io.StringIO()
    # With all text quoted, a spreadsheet that splits at semicolons is less apt to find a new cell inside one.
    csv.writer(out, quoting=csv.QUOTE_NONNUMERIC).writerows([map(_inert, line) for line in lines])
    return out.getvalue()


def _point(row: Row, comparison: Comparison | None) -> dict[str, Any]:
    speedup = comparison.speedups.get(row.point.number) if comparison else None
    return {
        "run": row.run,
        "workers": row.workers,
        "cores": row.point.count("cores"),
        "env": row.point.environment,
        "args": {axis.name: value for axis, value in row.point.choices if axis.kind == "arg"},
        "state": row.state,
        "hosts": row.hosts,
        "seconds": row.seconds,
        "training_seconds": _rounded(row.training_seconds),
        "samples_per_second": _rounded(row.samples_per_second),
        "speedup": _rounded(speedup),
        "restarts": row.restarts,
        "metrics": row.metrics,
        "cause": row.cause or None,
        "warnings": row.warnings,
    }


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.6g}")


def _inert(cell: Any) -> Any:
    """A spreadsheet takes what follows an apostrophe as text. A number such as -1e-3 must stay a number."""
    if not isinstance(cell, str):
        return cell
    cell = re.sub(r"[\t\n]", " ", text.printable(cell))
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_SIGNS) and not re.fullmatch(NUMBER, cell) else cell
