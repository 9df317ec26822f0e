"""`tflaunch report`: one HTML page that needs no network and no script."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tflaunch.errors import cannot
from tflaunch.ui.report import page, subjects


def write_report(names: Sequence[str], output: Path | None) -> Path | None:
    """Returns the file, or None where the page went to standard output."""
    selection = subjects.select(names)
    content = page.render(selection).encode()
    if str(output) == "-":
        sys.stdout.buffer.write(content)
        return None
    default = f"{selection.names[0]}-report.html" if len(selection.names) == 1 else "report.html"
    path = output / default if output and output.is_dir() else output or Path(default)
    with cannot(f"write {path}", "Name another file with -o."):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return path
