"""Copying workers' logs to standard output."""

import sys

from tflaunch import text
from tflaunch.runs import logs
from tflaunch.store.paths import RunPaths


def print_logs(paths: RunPaths, rank: int | None, attempt: int | None, *, follow: bool) -> None:
    out = sys.stdout.buffer
    for data in logs.read(paths, rank, attempt, follow=follow):
        out.write(_for_terminal(data) if out.isatty() else data)
        out.flush()


def _for_terminal(data: bytes) -> bytes:
    return "\r".join(map(text.printable, data.decode(errors="replace").split("\r"))).encode()
