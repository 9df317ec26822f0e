"""Copying workers' logs to standard output."""

import sys
import time
from pathlib import Path

from tflaunch import text
from tflaunch.errors import DamagedFile, UsageError
from tflaunch.runs import following
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths

_BLOCK = 2**20


def print_logs(paths: RunPaths, rank: int | None, attempt: int | None, *, follow: bool) -> None:
    follower, out = following.RunFollower(paths), sys.stdout.buffer
    offsets: dict[Path, int] = {}
    showing, line_open = None, False
    while True:
        try:
            ended = follower.poll()[0].ended
        except DamagedFile:  # the logs are then all that tells how the run went
            ended = not runs.is_supervised(paths)
        found = paths.worker_logs()
        wanted = {key: path for key, path in found.items() if attempt in (None, key[0]) and rank in (None, key[1])}
        if found and not wanted and (ended or not follow):
            known = "attempts 0 to {} and ranks 0 to {}".format(*map(max, zip(*found, strict=True)))
            raise UsageError(f"there is no such log. {paths.root.name} has {known}.")
        for key, path in wanted.items():
            with open(path, "rb") as file:
                end = path.stat().st_size
                file.seek(offsets.get(path, 0))
                while file.tell() < end and (data := file.read(_BLOCK)):
                    if showing != key and None in (rank, attempt):
                        out.write(b"\n" * line_open + b"==> attempt %d, rank %d <==\n" % key)
                    showing, line_open = key, not data.endswith(b"\n")
                    out.write(_for_terminal(data) if out.isatty() else data)
                offsets[path] = file.tell()
        out.flush()
        if ended or not follow:
            return
        time.sleep(0.1)


def _for_terminal(data: bytes) -> bytes:
    return "\r".join(map(text.printable, data.decode(errors="replace").split("\r"))).encode()
