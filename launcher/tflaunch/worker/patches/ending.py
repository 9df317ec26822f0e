"""The ways in which a script can end before its last line: `os._exit`, an exec, and an error in a training thread."""

from __future__ import annotations

import threading
import traceback
from typing import Any

from tflaunch.wire.messages import is_peer_error
from tflaunch.worker.core.failures import report_exception
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import words

LOOPS = ("fitting", "stepping", "legacy", "tracking")
TRAINING = {"tflaunch.worker.core.collectives", *(f"tflaunch.worker.loops.{name}" for name in LOOPS)}


def exit_at_once(original: Any, status: int) -> None:
    if status == 0:
        run.reporter.finish()
    original(status)


def replace_program(original: Any, *args: Any, **kwargs: Any) -> None:
    if not run.reporter.is_worker:
        original(*args, **kwargs)
    with run.reporter.handing_over():
        original(*args, **kwargs)


def on_thread_error(original: Any, args: Any) -> None:
    """Fail the worker if the thread was training. That leaves the weights half done, and its peers waiting."""
    error = args.exc_value
    if run.reporter.is_worker and isinstance(error, Exception) and not threading.current_thread().daemon:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(args.exc_traceback)}
        if modules & TRAINING or is_peer_error(words(error)):
            report_exception(error)
    original(args)
