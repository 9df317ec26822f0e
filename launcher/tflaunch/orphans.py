"""Ending what workers leave behind, however it has detached itself. Elsewhere than on Linux this does nothing."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt() -> None:
    """From now on, a descendant whose parent ends becomes this process's child."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill() -> None:
    """End every child in another session than ours, and then the children that it leaves to us."""
    while killed := [pid for pid in _detached_children() if _kill(pid)]:
        for pid in killed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _detached_children() -> list[int]:
    found, own, own_session = [], os.getpid(), os.getsid(0)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _, parent, _, session = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if int(parent) == own and int(session) != own_session:
                found.append(int(folder.name))
    return found


def _kill(pid: int) -> bool:
    with suppress(OSError):  # one that was started through sudo is out of reach
        os.kill(pid, signal.SIGKILL)
        return True
    return False
