"""Python's debugger: its prompt gets the terminal that watches the run, and where there is none the run ends."""

import importlib
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from tflaunch.store import terminal
from tflaunch.store.files import is_held
from tflaunch.worker.core.clock import clock
from tflaunch.worker.core.frames import PACKAGE, call_site, caller
from tflaunch.worker.core.reporter import flush_output
from tflaunch.worker.core.runtime import run

TICK = 0.1
ADVICE = (
    "To debug, run `tflaunch up --workers 1` on this machine, in a terminal and without --detach. "
    "To pass over `breakpoint()`, add `--env PYTHONBREAKPOINT=0`"
)

_turn = threading.Lock()  # one thread has the terminal at a time
_thread = threading.local()


def is_pdb_a_debugger() -> bool:
    """A project may have a pdb.py of its own, as for the Protein Data Bank."""
    return hasattr(getattr(importlib.import_module("pdb"), "Pdb", None), "interaction")


def begin(original: Any, debugger: Any) -> None:
    """Refuse here if need be: by the first prompt, Python has left the line that called the debugger."""
    if _wants_terminal(debugger):
        _require_terminal()
    original(debugger)


def interact(original: Any, debugger: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(_thread, "is_at_prompt", False) or not _wants_terminal(debugger):  # the command `debug` nests prompts
        original(debugger, *args, **kwargs)
        return
    with _turn, run.reporter.paused(), run.progress.spending("script"), clock.stopped(), _meet_viewer() as viewer:
        with _terminal_of(viewer):
            original(debugger, *args, **kwargs)
        if debugger.quitting:  # pdb would raise BdbQuit, which the script could catch, and a retry would follow
            _quit(viewer)
        with suppress(OSError):
            viewer.send(terminal.GO_ON)


def stops_at(original: Any, debugger: Any, frame: FrameType) -> bool:
    """Step over our own code, and over the standard library where we are its caller."""
    if run.reporter.is_ending:  # a step from the last line would lead into Python's shutdown, where no thread can run
        sys.settrace(None)
        return False
    if not original(debugger, frame):
        return False
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return not _is_ours(frame)


def stack(original: Any, debugger: Any, *args: Any) -> tuple[list[tuple[FrameType, int]], int]:
    """The frames for `where`, `up` and `down`, without ours."""
    entries, current = original(debugger, *args)
    kept = [index for index, (frame, _) in enumerate(entries) if index == current or not _is_ours(frame)]
    return [entries[index] for index in kept], sum(index < current for index in kept)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE)


def _wants_terminal(debugger: Any) -> bool:
    """A remote debugger has streams of its own. A forked child gets no terminal under `multiprocessing` either."""
    return run.reporter.is_worker and (debugger.use_rawinput or debugger.stdin is sys.__stdin__)


def _require_terminal() -> None:
    if run.is_verifying:
        _refuse("`tflaunch verify` gives it no terminal")
    if run.world > 1:
        _refuse(f"it cannot be used with {run.world} workers")
    if not is_held(terminal.offer(run.paths)):
        _refuse("no terminal on its machine is watching this run")


def _refuse(because: str) -> NoReturn:
    run.refuse(f"the script enters the debugger at {_site()}, but {because}. {ADVICE}")


def _site() -> str:
    frame = caller("pdb", "bdb")
    return call_site() or f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _meet_viewer() -> socket.socket:
    path = terminal.address(run.paths, run.attempt)
    flush_output()  # the viewer shows the log to its end before it gives way
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            with terminal.shortened(path) as address:
                listener.bind(address)
            listener.listen()
            listener.settimeout(TICK)
            while True:
                _require_terminal()
                with suppress(TimeoutError):
                    viewer = listener.accept()[0]
                    viewer.settimeout(None)  # whatever default the script has set
                    path.unlink()
                    return viewer
    except OSError as error:
        _refuse(f"the socket {path}, which leads to the terminal, cannot be made ({error.strerror or error})")


@contextmanager
def _terminal_of(viewer: socket.socket) -> Iterator[None]:
    """Have the viewer's terminal as standard input and output, and receive the signals of its keys."""
    lent: list[int] = []
    with suppress(OSError):
        lent = socket.recv_fds(viewer, 1, 2)[1]
    if len(lent) != 2:
        _lose_terminal()
    with ExitStack() as undo:
        own = undo.enter_context(ExitStack())
        for fd in lent:
            own.callback(os.close, fd)
        for target, fd in enumerate((*lent, lent[1])):
            own.callback(os.close, saved := os.dup(target))
            own.callback(os.dup2, saved, target)
            os.dup2(fd, target)
        undo.callback(flush_output)
        signal.raise_signal(signal.SIGWINCH)  # readline was loaded without a terminal, and takes it for 80 columns wide
        undo.enter_context(_relaying_signals(viewer, own))
        undo.callback(setattr, _thread, "is_at_prompt", False)
        _thread.is_at_prompt = True
        try:
            yield
        except OSError:
            if os.isatty(0):  # or the prompt has failed because its terminal has hung up
                raise
            undo.close()
            _lose_terminal()


@contextmanager
def _relaying_signals(viewer: socket.socket, streams: ExitStack) -> Iterator[None]:
    """If the viewer goes away, close `streams` and end the run: the terminal is the shell's again."""
    prompt = threading.current_thread()
    wake, done = socket.socketpair()

    def relay() -> None:
        while wake not in select.select([viewer, wake], [], [])[0]:
            if not (byte := _receive(viewer)):
                streams.close()
                _lose_terminal()
            if prompt is threading.main_thread() and prompt.ident:  # only there does Python raise KeyboardInterrupt
                signal.pthread_kill(prompt.ident, byte[0])

    thread = threading.Thread(target=relay, name="tflaunch-terminal", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.close()
        thread.join()
        wake.close()


def _receive(viewer: socket.socket) -> bytes:
    with suppress(OSError):
        return viewer.recv(1)
    return b""


def _quit(viewer: socket.socket) -> NoReturn:
    """Only a viewer can have the run count as stopped by the user. The reporter's thread then ends this worker."""
    with suppress(OSError):
        viewer.send(terminal.QUIT)
    while (answer := _receive(viewer)) != terminal.STOPPING:
        if not answer:
            _lose_terminal()
    while True:
        threading.Event().wait()


def _lose_terminal() -> NoReturn:
    run.refuse("the terminal was closed while the script was stopped in the debugger")
