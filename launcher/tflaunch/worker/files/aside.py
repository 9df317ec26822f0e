"""Writing a file so that no reader and no later attempt finds half of it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tflaunch.store.files import locked
from tflaunch.worker.core.runtime import run


def write_aside(path: str, write: Callable[[str], object]) -> None:
    """Write into a new folder and move its files into place. A folder, since writers add suffixes and shards."""
    folder, name = os.path.split(path)
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.path.isfile(path)):
        write(path)  # a device, or an error that should name the real path
        return
    prefix = f".tflaunch-{hashlib.sha256(ascii((run.settings.run_dir, name)).encode()).hexdigest()[:8]}-"
    for stale in Path(folder).glob(prefix + "*") if run.attempt else ():  # from one that was killed while it wrote
        if not stale.name.startswith(f"{prefix}{run.attempt}-"):
            shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{run.attempt}-", dir=folder) as aside:
        write(os.path.join(aside, name))
        for written in os.listdir(aside):
            os.replace(os.path.join(aside, written), os.path.join(folder, written))


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """For tflaunch's own changes: take turns with the workers that share this host's run folder."""
    with run.progress.waiting("turn"), locked(run.scratch / "turn"), run.progress.waiting(None):
        yield
