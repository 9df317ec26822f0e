"""Telling whether a script, or a module of its own that it imports, has been edited."""

import ast
import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from tflaunch.wire import targets


def digests(script: str) -> dict[str, str]:
    """By path from the project folder."""
    root = targets.import_root(script, ".")
    found: dict[str, str] = {}
    waiting = [path.resolve() for path in targets.files(script, ".")]
    while waiting:
        path = waiting.pop()
        if (name := os.path.relpath(path)) in found:
            continue
        try:
            source = _code(path)
        except (OSError, ValueError):
            continue  # not a module of the project's
        found[name] = hashlib.sha256(source).hexdigest()
        waiting += _candidates(source, path, root)
    return found


def _code(path: Path) -> bytes:
    """A notebook's outputs and prose do not count."""
    if targets.kind(path.name) != "notebook":
        return path.read_bytes()
    from tflaunch.wire import notebooks

    return notebooks.as_script(path.read_bytes()).encode(errors="replace")


def edited(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return sorted(name for name in before | now if before.get(name) != now.get(name))


def _candidates(source: bytes, path: Path, root: Path) -> Iterator[Path]:
    """Every file that an import statement could mean."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        for alias in node.names:
            folder = path.parents[min(level, len(path.parents)) - 1] if level else root
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                yield from (folder / f"{part}.py", folder / part / "__init__.py")
                folder /= part
