"""The runs that belong to a search."""

import re
from contextlib import suppress

from tflaunch.errors import UsageError
from tflaunch.store import runs, stored
from tflaunch.store.paths import RunPaths


def _search_id(paths: RunPaths) -> str | None:
    with suppress(UsageError, OSError):
        return search.id if (search := stored.config(paths).search) else None
    return None


def searchers(chief: RunPaths) -> list[RunPaths]:
    """Those of a search's chief, in order. Another run may have such a name by chance."""
    if not chief.search.exists() or not (id := _search_id(chief)):
        return []
    named = (
        re.fullmatch(re.escape(chief.root.name) + r"\.([0-9]+)", path.name) for path in chief.root.parent.iterdir()
    )
    found = (runs.named(match.string) for match in sorted(filter(None, named), key=lambda match: int(match[1])))
    return [paths for paths in found if _search_id(paths) == id]
