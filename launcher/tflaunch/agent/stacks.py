"""Taking a worker's Python stacks for the user, without disturbing it, and making them easy to read."""

import os
import re
import signal
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tflaunch import processes
from tflaunch.agent import usage
from tflaunch.agent.workers import WorkerProcess

PIPE_TIME, SIGNAL_TIME = 2.0, 1.0  # for an answer
MARK = ">"
KEPT_FRAMES = 3  # at the inner end of a long stretch of other packages' frames
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+)(?: \[(.*)\])? \(most recent call first\):")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[^/]*/|^<|/__autograph_generated_")
_OURS = f"{Path(__file__).parents[1]}{os.sep}"

Source = Callable[[str, str], str]  # a file's line, by its number


class Frame(NamedTuple):
    path: str
    line: str
    function: str

    @property
    def is_users(self) -> bool:
        return not (self.path.startswith(_OURS) or _LIBRARY.search(self.path))


def take(worker: WorkerProcess, *, raw: bool, may_wake: bool) -> Generator[None, None, tuple[str, str]]:
    """faulthandler's dump, or else why there is none. It yields while it waits."""
    if worker.exited:
        return "", "it has ended"
    if not worker.pid or not (worker.is_mute or worker.stack.exists()):
        return "", "it is still starting, and has not come to the script"
    if worker.is_mute:
        cause = "under --raw nothing of tflaunch runs in it" if raw else "the script has replaced it by another program"
        return "", f"{cause}. On its host, `py-spy dump --pid {worker.pid}` can show its stack"
    is_stopped = bool((found := usage.sample(worker.pid)) and found.stopped)
    if is_stopped and not may_wake:
        return "", "it is stopped, as by SIGSTOP or a debugger. If it stays so, the run replaces it and logs its stack"
    worker.forget_stack()
    if not is_stopped and _ask_by_pipe(worker) and (dump := (yield from _await_dump(worker, PIPE_TIME))):
        return dump, ""
    if _ask_by_signal(worker, is_stopped) and (dump := (yield from _await_dump(worker, SIGNAL_TIME))):
        return dump, ""
    if worker.exited:
        return "", "it has ended"
    return "", "it does not answer. It may be stuck in the kernel, as on a disk that does not answer"


def _ask_by_pipe(worker: WorkerProcess) -> bool:
    with suppress(OSError):
        fd = os.open(worker.stack.with_suffix(".pipe"), os.O_WRONLY | os.O_NONBLOCK)
        with open(fd, "wb", buffering=0) as pipe:
            return bool(pipe.write(b"?"))
    return False


def _ask_by_signal(worker: WorkerProcess, is_stopped: bool) -> bool:
    """For a worker that holds the GIL. The signal would end one that has no handler, as just after an exec."""
    assert worker.pid
    if worker.exited or worker.is_mute or not _catches(worker.pid, signal.SIGUSR2):
        return False
    worker.ask_for_stack() if is_stopped else processes.send_to_main_thread(worker.pid, signal.SIGUSR2)
    return True


def _catches(pid: int, number: int) -> bool:
    with suppress(OSError):
        if mask := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace")):
            return bool(int(mask[1], 16) >> (number - 1) & 1)
    return True  # macOS has no /proc


def _await_dump(worker: WorkerProcess, seconds: float) -> Generator[None, None, str]:
    """It is whole once it has stopped growing."""
    deadline, before, dump = time.monotonic() + seconds, "", ""
    while time.monotonic() < deadline and not worker.exited and not (dump and dump == before):
        due = time.monotonic() + 0.02
        while time.monotonic() < due:
            yield
        with suppress(OSError):
            before, dump = dump, worker.stack.read_text(errors="replace")
    return dump


def render(dump: str, source: Source) -> str:
    """The main thread, and each other that is in the user's code. The user's frames are marked, and have their lines."""
    threads: list[tuple[str, list[Frame]]] = []
    idents = set[int]()
    for line in dump.splitlines():
        if head := _THREAD.match(line):
            if (ident := int(head[1], 16)) in idents:  # a late answer to the pipe has followed that to the signal
                break
            idents.add(ident)
            threads.append((head[2] or "", []))
        elif threads and (frame := _FRAME.match(line)):
            threads[-1][1].insert(0, Frame(*frame.groups()))
    shown = [("The main thread", frames) for _, frames in threads[-1:]]
    shown += [(f"The thread {name}" if name else "Another thread", frames) for name, frames in threads[:-1]]
    lines = []
    for number, (title, frames) in enumerate(shown):
        if not number or any(frame.is_users for frame in frames):
            lines += [f"{title}, most recent call last:", *_frames(frames, source)]
    return "\n".join(lines)


def _frames(frames: list[Frame], source: Source) -> list[str]:
    first = next((number for number, frame in enumerate(frames) if frame.is_users), 0)
    stretches = [list(stretch) for _, stretch in groupby(frames[first:], lambda frame: frame.is_users)]
    lines = []
    for stretch in stretches:
        kept = len(stretch) if stretch[0].is_users else KEPT_FRAMES * (2 if stretch is stretches[-1] else 1)
        if len(stretch) > kept + 1:
            lines.append(f"  [{len(stretch) - kept} frames of other packages]")
            stretch = stretch[-kept:]
        for frame in stretch:
            lines.append(
                f'{MARK if frame.is_users else " "} File "{frame.path}", line {frame.line}, in {frame.function}'
            )
            if frame.is_users and (code := source(frame.path, frame.line)):
                lines.append(f"{MARK}   {code}")
    return lines
