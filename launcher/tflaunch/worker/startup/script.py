"""Running the script, or another target, as `python` would, to the end of its threads and exit hooks."""

import atexit
import builtins
import importlib
import os
import runpy
import sys
import threading
import types
from importlib.machinery import ModuleSpec, SourceFileLoader

from tflaunch.wire import targets
from tflaunch.worker.core import sources
from tflaunch.worker.core.runtime import run
from tflaunch.worker.patches.ending import report_exception, report_exit
from tflaunch.worker.startup import function

LONG_WAIT = 10.0
NOTEBOOKS = "tflaunch.worker.startup.notebook"


def execute(argv: list[str]) -> None:
    main = types.ModuleType("__main__")
    vars(main).update(__cached__=None, __builtins__=builtins)
    sys.modules["__tflaunch_boot__"], sys.modules["__main__"] = sys.modules["__main__"], main
    sys.argv = list(argv)
    sys.path.insert(0, str(targets.import_root(argv[0], ".")))
    try:
        _RUNNERS[targets.kind(argv[0])](main, argv[0])
    except BaseException as error:
        if not run.reporter.is_worker:
            raise
        if not isinstance(error, SystemExit):
            report_exception(error, argv[0])
        elif error.code is not None and not (isinstance(error.code, int) and error.code == 0):
            report_exit(error.code)

    if run.reporter.is_worker:
        _finish()


def _run_script(main: types.ModuleType, target: str) -> None:
    path = os.path.abspath(target)
    vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
    exec(sources.compile_pinned(path), vars(main))


def _run_module(main: types.ModuleType, target: str) -> None:
    sys.argv[0] = "-m"
    try:
        runpy._run_module_as_main(targets.name(target))  # type: ignore[attr-defined]  # which `python -m` calls
    except SystemExit as leaving:
        if isinstance(leaving.__context__, runpy._Error):  # type: ignore[attr-defined]
            raise ImportError(str(leaving.__context__)) from None
        raise


def _run_notebook(main: types.ModuleType, target: str) -> None:
    try:
        notebook = importlib.import_module(NOTEBOOKS)
    except ModuleNotFoundError as error:
        fix = "Install ipython and nbformat there. On SSH hosts, `setup: auto` in the spec does that"
        run.refuse(f"a notebook needs IPython and nbformat, and {sys.executable} has no {error.name}. {fix}")
    _name_without_file(main)
    notebook.execute(main, os.path.abspath(target))


def _run_function(main: types.ModuleType, target: str) -> None:
    vars(main)["__file__"] = os.path.abspath(target)  # by which checkpoints know its classes for the user's own
    _name_without_file(main)
    function.execute(main)


def _name_without_file(main: types.ModuleType) -> None:
    """Or a child that multiprocessing spawns would run `__file__` as a script."""
    main.__spec__ = ModuleSpec("__main__", None)


_RUNNERS = {"script": _run_script, "module": _run_module, "notebook": _run_notebook, "function": _run_function}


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
