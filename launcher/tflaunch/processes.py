"""Starting and signalling processes, and on Linux ending what workers leave behind, however it has detached itself."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes this process's child."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def start(command: list[Any], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program in a session of its own, out of reach of the terminal and its Ctrl-C. By default it has no input."""
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, start_new_session=True, **options)


def send(pid: int, number: int = signal.SIGKILL) -> bool:
    """Signal a process or a group. False if it has gone, or is out of reach, as after sudo."""
    with suppress(OSError):
        os.kill(pid, number)
        return True
    return False


def send_to_main_thread(pid: int, number: int) -> None:
    """macOS, and glibc before 2.30, have no call for this, so there any thread may take the signal."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, number)
    else:
        send(pid, number)


def stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on. The name before it may hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def kill_orphans() -> None:
    """End every child in another session than ours, and then the children that it leaves to us."""
    while killed := [pid for pid in _detached_children() if send(pid)]:
        for pid in killed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _detached_children() -> list[int]:
    found, own, own_session = [], os.getpid(), os.getsid(0)
    for pid in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        with suppress(OSError, ValueError):
            _, parent, _, session = stat(pid)[:4]
            if int(parent) == own and int(session) != own_session:
                found.append(pid)
    return found
