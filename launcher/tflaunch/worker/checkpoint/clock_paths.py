"""Keeping one folder for Keras's writers when the clock names it, in the cases that `files` cannot settle by the line:
the name differs between hosts, no call has made the folder yet, or the line has named several.

The name that the training call first had wins. The others become links to it, so that whatever the script does with
its own name, such as loading the best model, still works.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflaunch.store.files import write_atomically
from tflaunch.worker.core import collectives
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import aliases, aside, opening
from tflaunch.worker.files.history import history
from tflaunch.worker.files.names import CLOCK, local_path

_ATTRIBUTES = {"TensorBoard": "log_dir", "CSVLogger": "filename", "ModelCheckpoint": "filepath"}


def settle(fit: int, callbacks: list[Any], saved: list[str] | None) -> list[str]:
    """Point the writers of this `fit` at the paths that it first used, and return those."""
    writers = [
        (callback, _ATTRIBUTES[cls.__name__])
        for callback in callbacks
        for cls in type(callback).__mro__
        if cls.__name__ in _ATTRIBUTES and cls.__module__.startswith(("keras.", "tf_keras."))
    ]
    writers = [writer for writer in writers if local_path(getattr(*writer, None))]
    own = [run.portable(os.path.realpath(getattr(*writer))) for writer in writers]
    first = collectives.share((saved or _remember(fit, own)) if run.is_chief else None)[0]
    # A rank may have callbacks that the chief lacks, so paths pair up by their form.
    moves = []
    for writer, name in zip(writers, own, strict=True):
        alike = [other for other in first if CLOCK.sub("#", other) == CLOCK.sub("#", name)]
        if alike and name not in alike:
            moves.append((writer, Path(run.located(name)), Path(run.located(alike[0]))))
    # The lowest rank on a disk goes first, since it holds the open files.
    early, late = (moves, []) if run.is_first_in_folder else ([], moves)
    for move in early:
        _redirect(*move)
    if first:
        collectives.share(None)
    for move in late:
        _redirect(*move)
    return [run.portable(os.path.realpath(getattr(*writer))) for writer in writers]


def _remember(fit: int, own: list[str]) -> list[str]:
    record = run.paths.internal / f"paths-{run.settings.launch}-{fit}.json"
    with suppress(OSError, ValueError):
        return list(json.loads(record.read_bytes()))
    with suppress(OSError):
        if own:
            write_atomically(record, json.dumps(own).encode())
    return own


def _redirect(writer: tuple[Any, str], own: Path, first: Path) -> None:
    depth = next(n for n, (a, b) in enumerate(zip(own.parts, first.parts, strict=True), 1) if a != b)
    link, target = Path(*own.parts[:depth]), Path(*first.parts[:depth])
    if run.is_chief:
        run.notice(f"logs and models go on in {target}, where the first attempt began them", "info")
    with aside.one_at_a_time():
        if link.is_dir() and not link.is_symlink() and _is_new(link, own):
            _merge(link, target)
        if "{" not in link.name and not os.path.lexists(link):
            is_folder = depth < len(own.parts) or writer[1] == "log_dir"
            (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
            aliases.link(str(link), str(target))
    setattr(*writer, str(first))


def _is_new(folder: Path, inner: Path) -> bool:
    """Whether a folder is empty or of this attempt. An older one is the user's, and stays as it is."""
    inside = [str(path) for path in (inner, *inner.parents) if path.is_relative_to(folder)]
    return any(map(history().has_made, inside)) or not any(folder.iterdir())


def _merge(folder: Path, target: Path) -> None:
    for path in sorted(folder.rglob("*")):
        kept = target / path.relative_to(folder)
        if path.is_dir():
            kept.mkdir(parents=True, exist_ok=True)
        elif not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, kept)
        else:
            opening.carry_over(str(path), str(kept))
    shutil.rmtree(folder)
