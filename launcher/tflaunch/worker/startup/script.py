"""Running the script as `python SCRIPT` would, and reporting how it ends."""

from __future__ import annotations

import builtins
import os
import sys
import threading
import traceback
import types
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn

from tflaunch.wire.protocol import is_peer_error
from tflaunch.worker.core import sources
from tflaunch.worker.core.patching import PACKAGE, wrap
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import words

MAX_CAUSE = 400
USAGE_ERROR = 2  # as argparse exits
_TRAINING = {f"tflaunch.worker.loops.{name}" for name in ("fitting", "stepping", "legacy", "tracking")}
_TRAINING.add("tflaunch.worker.core.collectives")


def install() -> None:
    wrap(threading, "excepthook", _on_thread_error)


def _on_thread_error(original: Any, args: Any) -> None:
    """Python goes on when a thread raises. But one that was training leaves the weights half done, and its peers waiting."""
    error = args.exc_value
    if run.reporter.is_worker and isinstance(error, Exception) and not threading.current_thread().daemon:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(args.exc_traceback)}
        if modules & _TRAINING or is_peer_error(words(error)):
            _report_exception(error)
    original(args)


def execute(argv: list[str]) -> None:
    path = os.path.abspath(argv[0])
    main = types.ModuleType("__main__")
    vars(main).update(
        __file__=path, __cached__=None, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    sys.modules["__tflaunch_boot__"], sys.modules["__main__"] = sys.modules["__main__"], main
    sys.argv = list(argv)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        exec(sources.compile_pinned(path), vars(main))
    except BaseException as error:
        if not run.reporter.is_worker:
            raise
        if not isinstance(error, SystemExit):
            _report_exception(error)
        elif error.code is not None and not (isinstance(error.code, int) and error.code == 0):
            _report_exit(error.code)


def _report_exit(code: object) -> NoReturn:
    if isinstance(code, int):
        run.reporter.fail("exit", f"the script exited with code {words(code)}", retry=code != USAGE_ERROR)
    run.reporter.fail("exit", f"the script exited: {words(code)}", retry=True)


def _report_exception(error: BaseException) -> NoReturn:
    report = traceback.TracebackException.from_exception(error)
    # Our wrappers are noise, unless the error arose in one.
    report.stack[:] = [frame for frame in report.stack[:-1] if not frame.filename.startswith(PACKAGE)] + report.stack[
        -1:
    ]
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
