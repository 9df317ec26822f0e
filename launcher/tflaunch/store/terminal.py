"""How a viewer lends its terminal to a worker that has stopped in a debugger.

A viewer that has a terminal holds `offer`. The worker listens on `address` for as long as it waits for one, and the
viewer connects and passes its descriptors. Each byte that the viewer sends from then on is a signal's number. The
worker sends `GO_ON` or `QUIT` when it has let go of the terminal. Both paths are in folders that only their owner can enter.
"""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tflaunch.store.paths import RunPaths

GO_ON, QUIT = b"c", b"q"
STOPPING = b"\0"  # the viewer's answer to `QUIT`
_MAX_ADDRESS = 103  # bytes, on macOS. Linux takes 107.


def offer(paths: RunPaths) -> Path:
    """A lock. Its name hides it from other machines that have the folder, since no socket leads to them."""
    return paths.internal / f"terminal-{socket.gethostname().replace(os.sep, '-')}"


def address(paths: RunPaths, attempt: int) -> Path:
    return paths.scratch(attempt) / "debugger"


@contextmanager
def shortened(path: Path) -> Iterator[str]:
    """A name for the path that fits into a socket's address."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(prefix="tflaunch-", dir="/tmp") as folder:  # TMPDIR may be long too
        os.symlink(path.parent.absolute(), link := os.path.join(folder, "to"))
        yield os.path.join(link, path.name)
