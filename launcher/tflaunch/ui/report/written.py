"""The files that a run's script wrote."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch import text
from tflaunch.errors import UsageError
from tflaunch.store import stored
from tflaunch.store.files import read_records
from tflaunch.store.paths import RunPaths
from tflaunch.ui.report.markup import Content, note, shorten, table
from tflaunch.ui.report.subjects import ReportedRun

MAX_LISTED = 40
MAX_FOUND = 10_000


def files(run: ReportedRun) -> Content:
    """Keras's models and logs come first."""
    paths = run.paths
    named = [path for path in run.summary.files if path != str(paths.outputs)]
    found = dict.fromkeys(named)
    for path in (*_noted(paths), *_in_run_folder(paths)):
        if not any(path.startswith(folder + os.sep) for folder in named):
            found[path] = None
    rows: list[list[Content]] = [[shorten(path, 400), _size(path)] for path in list(found)[:MAX_LISTED]]
    count = f"{len(found):,}" if len(found) < MAX_FOUND else "very many"
    more = note(f"These are {MAX_LISTED} of {count} files.") if len(found) > MAX_LISTED else None
    return [table("files", ["file", "size"], rows), more] if rows else None


def _noted(paths: RunPaths) -> list[str]:
    """Those in the project, by the history that workers on this machine keep for a recovery."""
    found: set[str] = set()
    with suppress(UsageError, OSError, ValueError, LookupError, TypeError):
        project = os.path.realpath(stored.config(paths).project) + os.sep
        for _, kind, *rest in read_records(paths.changes):
            if kind == "fresh":
                found.clear()
            elif kind in ("wrote", "output", "moved"):
                found.add(rest[kind == "moved"])
        return sorted(path for path in found if path.startswith(project) and os.path.isfile(path))
    return []


def _in_run_folder(paths: RunPaths) -> Iterator[str]:
    """While a run works in a mirror of the project, `outputs` is a link to that, and is passed over."""
    ours = {paths.internal, paths.journal, paths.logs, paths.checkpoints, paths.workspace, paths.root / "void"}
    count = 0
    for folder, folders, names in os.walk(paths.root):
        folders[:] = sorted(name for name in folders if Path(folder, name) not in ours)
        yield from (os.path.join(folder, name) for name in sorted(names) if Path(folder, name) not in ours)
        if (count := count + len(names)) >= MAX_FOUND:
            return


def _size(path: str) -> str:
    try:
        return "a folder" if os.path.isdir(path) else text.size(os.path.getsize(path))
    except (OSError, ValueError):
        return "not here"
