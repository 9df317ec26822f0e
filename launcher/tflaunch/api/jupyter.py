"""A run's live display in the output of the notebook cell that has started it."""

import html
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from tflaunch.errors import UsageError
from tflaunch.runs.following import RunFollower
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary

INTERVAL = 0.5
_SIZE = 100, 24


def show(paths: RunPaths) -> None:
    """Keep it up to date until the run ends, whatever the kernel does meanwhile. Outside a kernel, do nothing."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        from IPython.display import display

        follower = RunFollower(paths)
        handle = display(_frame(follower.poll()[0]), raw=True, display_id=True)
        threading.Thread(target=_refresh, args=(follower, handle), name="tflaunch-display", daemon=True).start()


def _refresh(follower: RunFollower, handle: Any) -> None:
    with suppress(UsageError, OSError):  # the run was deleted
        for summary, _ in follower.updates(INTERVAL):
            handle.update(_frame(summary), raw=True)


def _frame(summary: Summary) -> dict[str, str]:
    from tflaunch.ui.live import display_lines

    lines = [line.plain for line in display_lines(summary, "", *_SIZE, time.time())]
    plain = "\n".join([*lines, summary.message]).rstrip()
    return {"text/plain": plain, "text/html": f"<pre>{html.escape(plain)}</pre>"}
