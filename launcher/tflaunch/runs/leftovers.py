"""Ending a trial's view of the files, which `worker/files/view.py` describes."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tflaunch.store import runs
from tflaunch.store.paths import RunPaths
from tflaunch.worker.files.view import HIDDEN


def heed_hangup() -> None:
    """Have a closed terminal interrupt this process, so that it leaves no links behind either."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGHUP, signal.default_int_handler)


@contextmanager
def cleared_after(paths: RunPaths) -> Iterator[None]:
    try:
        yield
    finally:
        runs.wait_for_processes(paths)
        clear(paths)


def clear(paths: RunPaths) -> None:
    """Take back the links that the trial was lent, put its downloads into Keras's cache, and drop all else."""
    folder = paths.internal.resolve() / HIDDEN
    for link in _noted(folder / "lent"):
        with suppress(OSError):
            if Path(os.readlink(link)).is_relative_to(folder):
                link.unlink()
    kept = _noted(folder / "kept")
    for download, target in zip(kept[::2], kept[1::2], strict=False):
        with suppress(OSError):
            _keep(download, target)
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)  # the script may have made it read-only
    shutil.rmtree(folder, ignore_errors=True)


def _noted(record: Path) -> list[Path]:
    return [Path(os.fsdecode(path)) for path in record.read_bytes().split(b"\0")[:-1]] if record.exists() else []


def _keep(download: Path, target: Path) -> None:
    """Whole or not at all, since Keras takes any file of that name for the download."""
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f".{download.name}")
    try:
        shutil.move(download, part)
        part.rename(target)
    finally:
        part.unlink(missing_ok=True)
