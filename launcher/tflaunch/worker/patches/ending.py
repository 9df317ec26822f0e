"""Reporting how a script ends before its last line: by an error in it or in a training thread, an exit or an exec."""

import os
import re
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from tflaunch.wire import targets
from tflaunch.wire.messages import is_peer_error
from tflaunch.worker.core.frames import CELLS, PACKAGE
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import words
from tflaunch.worker.files.places import FILES
from tflaunch.worker.patches.trackers.session import advice_on, before_failure, session

MAX_CAUSE = 400
USAGE_ERROR = 2  # as argparse exits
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


def report_exit(code: object) -> NoReturn:
    before_failure()
    if isinstance(code, int):
        run.reporter.fail("exit", f"the script exited with code {words(code)}", retry=code != USAGE_ERROR)
    run.reporter.fail("exit", f"the script exited: {words(code)}", retry=True)


def report_exception(error: BaseException, target: str = "") -> NoReturn:
    report = traceback.TracebackException.from_exception(error)
    # Our wrappers are noise, unless the error arose in one. Those of files only pass on what the system has said.
    is_ours = bool(report.stack) and not (isinstance(error, OSError) and report.stack[-1].filename.startswith(FILES))
    end = slice(-1 if is_ours else None)
    report.stack[end] = [frame for frame in report.stack[end] if not frame.filename.startswith((PACKAGE, CELLS))]
    detail = "".join(report.format()).rstrip()
    cause = f"{type(error).__name__}: {_first_line(error)}".rstrip(": ")[:MAX_CAUSE]
    cause += _cell(error, report) + advice_on(error)
    if isinstance(error, ImportError):
        cause += _advice_on_import(error, target)
    has_lost_peer = is_peer_error(words(error)) or type(error).__name__ == "UnavailableError"
    victim = has_lost_peer and run.world > 1 and type(error).__module__.startswith("tensorflow")
    victim = victim or session().has_ended_for_peer  # a tracker may refuse a report to the run that was closed
    is_lasting = isinstance(error, ImportError | SyntaxError) or type(error).__module__ == "IPython.core.error"
    before_failure()
    run.reporter.fail("exception", cause, detail, victim=victim, retry=not is_lasting)


def _cell(error: BaseException, report: traceback.TracebackException) -> str:
    """The last line of a notebook on the error's way."""
    places = [(frame.filename, frame.lineno) for frame in report.stack]
    places += [(str(error.filename), error.lineno)] if isinstance(error, SyntaxError) else []
    cells = [
        f" ({cell[1]}, line {line})" for name, line in places if (cell := re.search(r"(?i)\.ipynb, (cell.*)", name))
    ]
    return "".join(cells[-1:])


def _advice_on_import(error: ImportError, target: str) -> str:
    if target and targets.kind(target) == "script":
        parts = Path(os.path.relpath(run.project / target, run.project)).with_suffix("").parts
        # As a script, a module has no package, and its package's folder is not on the path.
        is_relative = "no known parent package" in words(error)
        if is_relative or (len(parts) > 1 and isinstance(error, ModuleNotFoundError) and error.name == parts[0]):
            if len(parts) > 1 and all(map(str.isidentifier, parts)):
                return f". {target} is part of a package, so run it as a module: `tflaunch up -m {'.'.join(parts)}`"
            return ". Run it as a module, from the folder that holds its package: `tflaunch up -m PACKAGE.MODULE`"
    if "relative import" in words(error):
        return ""
    return f". The workers run under {sys.executable}. Install it there, or name another interpreter with --python"


def _first_line(error: BaseException) -> str:
    lines = [line.strip() for line in words(error).splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):  # the cause follows a stack
        lines = [line for line in lines[1:] if not line.startswith(("Detected at node", "File ", "<stack traces"))]
    return lines[0] if lines else ""
