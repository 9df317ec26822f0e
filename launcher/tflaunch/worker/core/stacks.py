"""A worker's answer when its agent asks for its Python stacks. `agent.stacks` is the other side."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress

from tflaunch.worker.core.runtime import run


def serve() -> None:
    """Write all stacks when a byte comes through a pipe, or on SIGUSR2.

    faulthandler needs no GIL, so it works whatever the worker is stuck in. For the same reason it can crash a worker
    whose threads are running Python, so the agent tries the pipe first.
    """
    faulthandler.enable()
    stack = run.paths.worker_stack(run.attempt, run.rank)
    pending, pipe = stack.with_suffix(".new"), stack.with_suffix(".pipe")
    output = os.open(pending, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(signal.SIGUSR2, output)
    with suppress(OSError):  # some file systems have no pipes
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe, 0o600)
        ends = os.open(pipe, os.O_RDWR), output
        threading.Thread(target=_answer, args=ends, name="tflaunch-stacks", daemon=True).start()
    pending.rename(stack)


def _answer(pipe: int, output: int) -> None:
    with suppress(OSError):
        while os.read(pipe, 4096):
            os.write(output, _dump().encode(errors="replace"))


def _dump() -> str:
    """In faulthandler's format, which has the main thread last."""
    names, main = {thread.ident: thread.name for thread in threading.enumerate()}, threading.main_thread().ident
    lines = []
    for ident, top in sorted(sys._current_frames().items(), key=lambda item: item[0] == main):
        name = " ".join(names.get(ident, "").split())
        lines.append(f"Thread {ident:#x}" + f" [{name}]" * bool(name) + " (most recent call first):")
        for frame, line in traceback.walk_stack(top):
            lines.append(f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}')
        lines.append("")
    return "\n".join(lines)
