"""Taking a `CSVLogger(append=True)` file back to a checkpoint, without losing a row that something else wrote.

Each row is noted before it is written. Every worker formats the same rows and notes them, so that whichever host has
the chief next knows them.
"""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import wrapt

from tflaunch.store.files import append_record, read_records
from tflaunch.worker.core.runtime import per_run, run

# By path, the checksums of this run's rows that stand in the file.
_rows = per_run(lambda: defaultdict[str, list[int]](list))


class NotingFile(wrapt.ObjectProxy):
    """Stands in for the logger's open file."""

    def __init__(self, file: Any, path: str, fit: int) -> None:
        super().__init__(file)
        self._self_note = partial(_note, path, fit)
        _rows().setdefault(path, [])

    def write(self, text: str) -> Any:
        self._self_note(map(zlib.crc32, text.encode(self.encoding).splitlines(keepends=True)))
        return self.__wrapped__.write(text)


def _note(path: str, fit: int | None, rows: Iterable[int]) -> None:
    _rows()[path] += (rows := list(rows))
    append_record(run.paths.internal / f"rows-{run.attempt}-{run.rank}.jsonl", [path, fit, rows])


def _earlier_rows(path: str, fit: int | None = None) -> Counter[int]:
    """The rows that attempts have noted, each as often as any one has it: an attempt writes lost rows again."""
    found: Counter[int] = Counter()
    for ledger in run.paths.internal.glob("rows-*.jsonl"):
        own = (rows for noted, its_fit, rows in read_records(ledger) if noted == path and fit in (None, its_fit))
        found |= Counter(row for rows in own for row in rows)
    return found


def written() -> dict[str, list[int]]:
    """This run's rows in each file, for a checkpoint."""
    return {path: list(rows) for path, rows in _rows().items()}


def adopt(path: str, rows: list[int]) -> None:
    """Go on from a checkpoint's rows."""
    _note(path, None, (Counter(rows) - Counter(_rows()[path])).elements())
    _rows()[path] = list(rows)


def restore(path: str, saved: bytes) -> None:
    """Make the file what it was, followed by all that others have added since."""
    ours = Counter(_rows()[path])
    known = Counter(map(zlib.crc32, saved.splitlines(keepends=True))) + (_earlier_rows(path) - ours)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    _rewrite(path, 0, saved, known)


def undo(path: str, fit: int, start: int) -> None:
    """Remove the rows of a fit that no checkpoint covers. It began to write at `start`."""
    _rewrite(path, start, b"", _earlier_rows(path, fit))


def _rewrite(path: str, start: int, first: bytes, dropped: Counter[int]) -> None:
    """Put `first` at `start` and drop some rows after it. In place, since another program may hold the file open."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        file.seek(start)
        old, kept = file.read(), [first]
        for line in [] if first.startswith(old) else old.splitlines(keepends=True):
            if dropped[zlib.crc32(line)] > 0:
                dropped[zlib.crc32(line)] -= 1
            else:
                kept.append(line)
        if (new := b"".join(kept)) != old:
            file.seek(start)
            file.write(new)
            file.truncate()
