"""The end of a script: the worker gives its word only where `python SCRIPT` would have exited with 0, and by itself."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Any

from tflaunch.worker.core.patching import wrap
from tflaunch.worker.core.runtime import run

LONG_WAIT = 10.0


def install() -> None:
    wrap(os, "_exit", _exit)
    for name in ("execv", "execve"):  # the other forms call these
        wrap(os, name, _exec)


def _exit(original: Any, status: int) -> None:
    if status == 0:
        run.reporter.finish()
    original(status)


def _exec(original: Any, *args: Any, **kwargs: Any) -> None:
    if not run.reporter.is_worker:
        original(*args, **kwargs)
    with run.reporter.handing_over():
        original(*args, **kwargs)


def finish() -> None:
    """The script has returned. What follows is the start of Python's own shutdown, which then finds it done."""
    if not run.reporter.is_worker:
        return
    reminder = threading.Timer(LONG_WAIT, _remind)
    reminder.daemon = True
    reminder.start()
    threading._shutdown()  # type: ignore[attr-defined]  # also joins the pools of concurrent.futures
    atexit._run_exitfuncs()  # and these the children of multiprocessing
    reminder.cancel()
    run.reporter.finish()


def _remind() -> None:
    names = [thread.name for thread in threading.enumerate() if thread.is_alive() and not thread.daemon]
    awaited = next((f"its thread {name}" for name in names if name != threading.main_thread().name), "an exit hook")
    run.notice(
        f"the script is past its last line and waits for {awaited}, as it would under `python`. "
        "`tflaunch down` stops the run",
        "info",
    )
