"""Finding the checkpoint that belongs to a call of `fit`. The chief looks, and hands it to the others."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflaunch.store import checkpoints
from tflaunch.store.checkpoints import Position
from tflaunch.worker import collectives, snapshot, sources
from tflaunch.worker.patching import call_site
from tflaunch.worker.runtime import run

Call = dict[str, Any]
START_OVER = "To train from the start, use `tflaunch restart --fresh`"


def describe_call(kind: str, data: Any = None, initial_epoch: int = 0, epochs: int | None = None) -> Call:
    return {
        "kind": kind,
        "site": call_site(),
        "code": sources.digest(),
        "data": data,
        "initial_epoch": initial_epoch,
        "epochs": epochs,
    }


@dataclass
class Saved:
    position: Position
    content: dict[str, Any]
    arrays: list[Any]
    edited: bool  # whether the user has changed the code since

    def get(self, key: str) -> Any:
        return snapshot.unpack(self.content[key], self.arrays)


def fetch(position: Position, blob: str, wanted: bool = True) -> bytes | None:
    """A blob, from this host's disk where it is there, else from the chief. Every worker must call."""
    data = None
    if wanted:
        with suppress(checkpoints.Damaged):
            data = checkpoints.read_blob(Path(run.settings.checkpoint_dir, position.name), blob)
    if any(collectives.share(wanted and data is None)):
        if run.is_chief and data is None:
            data = checkpoints.read_blob(Path(run.settings.checkpoint_dir, position.name), blob)
        data = collectives.broadcast(data or b"")
    return data


class Catalog:
    def __init__(self) -> None:
        self._folder = Path(run.settings.checkpoint_dir)
        self._unclaimed: dict[int, list[Position]] = {}  # by fit, newest first
        self._next_fit = 0
        if run.is_chief:
            for position in sorted(checkpoints.scan(self._folder), key=lambda p: (-p.fit, p), reverse=True):
                self._unclaimed.setdefault(position.fit, []).append(position)
            self._next_fit = 1 + max(self._unclaimed, default=-1)
            if run.settings.expected_step is not None and not self._unclaimed:
                run.refuse(
                    f"the checkpoint of step {run.settings.expected_step:,} is gone from {self._folder}. {START_OVER}"
                )

    def claim(self, call: Call) -> tuple[int, Saved | None]:
        """The number of this call, and what an earlier attempt saved of it."""
        choice = self._choose(call) if run.is_chief else None
        fit, name, content = json.loads(collectives.broadcast(json.dumps(choice).encode()))
        if not (position := name and Position.parse(name)):
            return fit, None
        data = fetch(position, content["arrays"])
        assert data is not None
        edited = content["call"]["code"] != call["code"] and position.attempt < run.settings.launch
        return fit, Saved(position, content, snapshot.from_bytes(content["layout"], data), edited)

    def discard_later(self) -> None:
        """This call trains on, so what later calls made of its old result is void."""
        self._unclaimed.clear()

    def _choose(self, call: Call) -> tuple[int, str | None, Any]:
        first = next(iter(self._unclaimed), None)
        fit = next((fit for fit in self._unclaimed if self._matches(fit, call)), None)
        if fit is None and first is not None:
            position, content = self._newest(first, checkpoints.read_manifest)
            if not position.end and _same_place(content["call"], call):
                run.notice("the data given to fit differs from the data at the checkpoint; training goes on with it")
                fit = first
            else:
                run.notice(
                    f"no checkpoint belongs to the call at {call['site']} with this data, so it trains from its start"
                )
        if fit is None:
            self._next_fit += 1
            return self._next_fit - 1, None, None
        position, content = self._newest(fit, _read_whole)
        self._unclaimed = {other: positions for other, positions in self._unclaimed.items() if other > fit}
        return fit, position.name, content

    def _matches(self, fit: int, call: Call) -> bool:
        """Scripts with resume logic of their own skip calls, so the order of calls does not identify them."""
        position, content = self._newest(fit, checkpoints.read_manifest)
        saved = content["call"]
        passed = position.end and call["epochs"] != saved["epochs"] and call["initial_epoch"] >= (saved["epochs"] or 0)
        return bool(saved["data"] == call["data"] and _same_place(saved, call) and not passed)

    def _newest(self, fit: int, read: Callable[[Path], Any]) -> tuple[Position, Any]:
        positions = self._unclaimed[fit]
        while positions:
            try:
                return positions[0], read(self._folder / positions[0].name)
            except checkpoints.Damaged as damage:
                run.notice(f"skipped the damaged checkpoint {positions.pop(0).name}: {damage}")
            except checkpoints.TooNew as error:
                run.refuse(str(error))
        run.refuse(f"no checkpoint in {self._folder} is usable. {START_OVER}")


def _same_place(saved: Call, call: Call) -> bool:
    is_edited = saved["code"] != call["code"]  # an edit moves lines
    return bool(saved["kind"] == call["kind"] and (saved["site"] == call["site"] or is_edited))


def _read_whole(checkpoint: Path) -> Any:
    content = checkpoints.read_manifest(checkpoint)
    for blob in checkpoints.blobs(content):
        checkpoints.check_blob(checkpoint, blob)
    return content


@functools.cache
def catalog() -> Catalog:
    return Catalog()
