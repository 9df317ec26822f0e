"""Taking back what Keras wrote for a training call that has turned out void.

It happens before the script's first line, since a script may load its newest model long before it calls `fit`. So
nothing here imports TensorFlow.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from tflaunch.store.files import append_record, read_records
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import aside

# What Keras keeps beside a model. Left alone, these would have `BackupAndRestore` skip the epochs of the void call.
_BESIDE = {"latest.weights.h5": ("latest.weights.h5.bkp", "training_metadata.json", "training_metadata.json.bkp")}


def _ledger(fit: int) -> Path:
    return run.paths.written / f"fit-{fit}.jsonl"


def _stamp(path: str) -> list[int]:
    stat = os.stat(path)
    return [stat.st_size, stat.st_mtime_ns]


def _note(fit: int, kind: str, path: str, state: object) -> None:
    run.paths.written.mkdir(exist_ok=True)
    append_record(_ledger(fit), [kind, path, state])


def note_model(fit: int, path: str) -> None:
    """The call has just written this model."""
    with suppress(OSError):
        _note(fit, "model", path, _stamp(path))


def note_log(fit: int, path: str, size: int) -> None:
    """The call is about to write to this CSV log, which has this size."""
    with suppress(OSError):
        _note(fit, "csv", path, size)


def take_back() -> None:
    """Of the workers that share a run folder, the first does it, and the others wait for that."""
    for fit in run.settings.void_fits:
        with aside.one_at_a_time():
            records = list(read_records(_ledger(fit)))
            for path, stamp in {path: stamp for kind, path, stamp in records if kind == "model"}.items():
                _set_aside(fit, path, stamp)
            for path, start in {path: size for kind, path, size in reversed(records) if kind == "csv"}.items():
                _remove_rows(fit, path, start)
            _ledger(fit).unlink(missing_ok=True)  # the new training may write the very same rows


def _remove_rows(fit: int, path: str, start: int) -> None:
    # It needs wrapt, which a Python without TensorFlow lacks.
    from tflaunch.worker.checkpoint import appended_logs  # noqa: PLC0415

    with suppress(OSError):
        if os.path.getsize(path) > start:
            appended_logs.undo(path, fit, start)


def _set_aside(fit: int, path: str, stamp: list[int]) -> None:
    """Unless something else has written it since. It is kept, as it may have replaced the user's only copy."""
    with suppress(FileNotFoundError):
        if _stamp(path) != stamp:
            return
    folder, name = os.path.split(path)
    for file in filter(os.path.isfile, (os.path.join(folder, one) for one in (*_BESIDE.get(name, ()), name))):
        kept = run.paths.root / "void" / f"fit-{fit}" / run.portable(file).partition(":")[2].lstrip("/")
        try:
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, kept)
        except OSError as error:
            run.refuse(f"{file} comes from steps that may be wrong, and cannot be moved: {error.strerror}. Remove it")
