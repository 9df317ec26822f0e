"""Naming a path so that it means the same on every host. Hosts keep the run and the project in different places."""

from __future__ import annotations

import os
from pathlib import Path

from tflaunch.worker.core.runtime import run


def portable(path: str) -> str:
    for prefix, root in _roots():
        if Path(path).is_relative_to(root):
            return f"{prefix}:{Path(path).relative_to(root)}"
    return f"/:{path}"


def located(name: str) -> str:
    prefix, _, rest = name.partition(":")
    return os.path.join(dict(_roots()).get(prefix, "/"), rest)


def _roots() -> list[tuple[str, str]]:
    return [("run", os.path.realpath(run.paths.root)), ("project", os.path.realpath(run.project))]
