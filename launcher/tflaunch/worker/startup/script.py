"""Running the script as `python SCRIPT` would, to the end of its threads and exit hooks."""

import atexit
import builtins
import os
import sys
import threading
import types
from importlib.machinery import SourceFileLoader

from tflaunch.worker.core import sources
from tflaunch.worker.core.runtime import run
from tflaunch.worker.patches.ending import report_exception, report_exit

LONG_WAIT = 10.0


def execute(argv: list[str]) -> None:
    path = os.path.abspath(argv[0])
    main = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins, __loader__=loader)
    sys.modules["__tflaunch_boot__"], sys.modules["__main__"] = sys.modules["__main__"], main
    sys.argv = list(argv)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        exec(sources.compile_pinned(path), vars(main))
    except BaseException as error:
        if not run.reporter.is_worker:
            raise
        if not isinstance(error, SystemExit):
            report_exception(error)
        elif error.code is not None and not (isinstance(error.code, int) and error.code == 0):
            report_exit(error.code)

    if run.reporter.is_worker:
        _finish()


def _finish() -> None:
    """The script has returned. What follows is the start of Python's own shutdown, which then finds it done."""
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
    said = f"the script is past its last line and waits for {awaited}, as it would under `python`"
    run.notice(f"{said}. `tflaunch down` stops the run", "info")
