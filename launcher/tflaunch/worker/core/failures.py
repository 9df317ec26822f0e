"""Reporting the exception or the exit with which a script has failed."""

from __future__ import annotations

import sys
import traceback
from typing import NoReturn

from tflaunch.wire.messages import is_peer_error
from tflaunch.worker.core.frames import PACKAGE
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import words

MAX_CAUSE = 400
USAGE_ERROR = 2  # as argparse exits


def report_exit(code: object) -> NoReturn:
    if isinstance(code, int):
        run.reporter.fail("exit", f"the script exited with code {words(code)}", retry=code != USAGE_ERROR)
    run.reporter.fail("exit", f"the script exited: {words(code)}", retry=True)


def report_exception(error: BaseException) -> NoReturn:
    report = traceback.TracebackException.from_exception(error)
    # Our wrappers are noise, unless the error arose in one.
    report.stack[:-1] = [frame for frame in report.stack[:-1] if not frame.filename.startswith(PACKAGE)]
    detail = "".join(report.format()).rstrip()
    cause = f"{type(error).__name__}: {_first_line(error)}".rstrip(": ")[:MAX_CAUSE]
    if isinstance(error, ImportError):
        cause += (
            f". The workers run under {sys.executable}. Install it there, or name another interpreter with --python"
        )
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    victim = (
        from_tensorflow
        and run.world > 1
        and (is_peer_error(words(error)) or type(error).__name__ == "UnavailableError")
    )
    run.reporter.fail("exception", cause, detail, victim=victim, retry=not isinstance(error, ImportError | SyntaxError))


def _first_line(error: BaseException) -> str:
    lines = [line.strip() for line in words(error).splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):  # the cause follows a stack
        lines = [line for line in lines[1:] if not line.startswith(("Detected at node", "File ", "<stack traces"))]
    return lines[0] if lines else ""
