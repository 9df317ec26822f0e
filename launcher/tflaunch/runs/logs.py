"""Reading workers' logs as one stream."""

import time
from collections.abc import Iterator
from pathlib import Path

from tflaunch.errors import DamagedFile, UsageError
from tflaunch.runs import following
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths

_BLOCK = 2**20


def read(paths: RunPaths, rank: int | None, attempt: int | None, *, follow: bool) -> Iterator[bytes]:
    """Unless one log is chosen, a line ahead of each says whose it is."""
    follower = following.RunFollower(paths)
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
                        yield b"\n" * line_open + b"==> attempt %d, rank %d <==\n" % key
                    showing, line_open = key, not data.endswith(b"\n")
                    yield data
                offsets[path] = file.tell()
        if ended or not follow:
            return
        time.sleep(0.1)
