"""Finding the checkpoint that belongs to a call of `fit`. The chief looks, and hands it to the others."""

import functools
import io
import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from tflaunch.store import checkpoints
from tflaunch.store.checkpoints import Position
from tflaunch.worker.checkpoint import conversion
from tflaunch.worker.checkpoint.content import C, Saved, from_manifest
from tflaunch.worker.checkpoint.stored_arrays import StoredArrays
from tflaunch.worker.core import collectives, sources
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.identity import agreement, call, matching, place, weights
from tflaunch.worker.identity.matching import Call, Candidate

START_OVER = "To train from the start, use `tflaunch restart --fresh`"


@dataclass
class Claim(Generic[C]):
    """A training call, with the checkpoint that belongs to it."""

    number: int  # of the call, among those of the run
    call: Call
    saved: Saved[C] | None  # by an earlier attempt
    trail: weights.Trail

    @property
    def saves_first_step(self) -> bool:
        """Whether the call needs a checkpoint at once.

        Nothing else would bring back the weights that it drew, should the script skip the calls before it.
        The rounds of a loop over one model draw none.
        """
        return not self.saved and self.number > 0 and (self.call["has_drawn"] or not self.call["in_loop"])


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


def _open(position: Position, blob: str) -> io.BufferedIOBase:
    """Like `fetch`, for a blob that the chief has just checked. One that is on this host's disk stays there."""
    checkpoint, file = Path(run.settings.checkpoint_dir, position.name), None
    with suppress(checkpoints.Damaged, OSError):
        if not run.is_chief:
            checkpoints.read_blob(checkpoint, blob, keep=False)
        file = open(checkpoint / blob, "rb")  # noqa: SIM115
    if any(collectives.share(file is None)):
        data = collectives.broadcast(checkpoints.read_blob(checkpoint, blob) if run.is_chief else b"")
        return file or io.BytesIO(data)
    assert file
    return file


class Catalog:
    """The checkpoints of earlier attempts that no call has claimed yet."""

    def __init__(self) -> None:
        self._folder = Path(run.settings.checkpoint_dir)
        self._unclaimed: dict[int, list[Position]] = {}  # by fit, newest first
        self._candidates: dict[int, Candidate] = {}
        self._calls, self._next_fit = itertools.count(), 0
        if run.is_chief:
            checkpoints.mark_void(self._folder, run.settings.void_fits)
            void = {*run.settings.void_fits, *checkpoints.void_fits(self._folder)}  # a full disk may take no mark
            for position in sorted(checkpoints.scan(self._folder), key=lambda p: (-p.fit, p), reverse=True):
                if position.fit not in void:
                    self._unclaimed.setdefault(position.fit, []).append(position)
            self._next_fit = 1 + max([-1, *self._unclaimed, *void])
            if (step := run.settings.expected_step) is not None and not checkpoints.holds_any(self._folder):
                run.refuse(f"the checkpoint of step {step:,} is gone from {self._folder}. {START_OVER}")

    def claim(self, subject: call.Subject, kind: type[C], arrays: int | None = None) -> Claim[C]:
        """Find the call's checkpoint, and check that all workers have made the same call."""
        settings, start = call.settings(subject), weights.mark(subject.variables())
        described = call.describe(subject, settings, arrays)
        trails = collectives.share(sorted(set(weights.trails().get(start, []))))
        choice = self._choose(described, {trail for own in trails for trail in own}) if run.is_chief else None
        fit, known, name, manifest, edited = json.loads(collectives.broadcast(json.dumps(choice).encode()))
        position = name and Position.parse(name)
        # Where the script resumes by itself, each worker may find its own files. The checkpoint then overrides them.
        if not (position and any(trails)):
            epochs = {"epochs": described["epochs"], "initial_epoch": described["initial_epoch"]}
            agreement.compare(subject, settings, epochs if edited or not position else {})
        saved = None
        if position:
            with run.progress.spending("restore"):
                values = StoredArrays(manifest["layout"], _open(position, manifest["arrays"]))
            saved = Saved(position, from_manifest(kind, manifest), values, manifest["files"], edited)
            conversion.note_call(position, described)
        return Claim(fit, known, saved, weights.Trail(known["id"], start, subject.variables))

    def discard_later(self) -> None:
        """Forget the other calls' checkpoints. This one trains on, so what they made of its old result is void."""
        self._unclaimed.clear()

    def _choose(self, described: Call, trails: set[str]) -> tuple[int, Call, str | None, Any, bool]:
        described = {**described, "id": f"{run.attempt}-{next(self._calls)}"}
        lines = functools.cache(lambda: place.lines_of(sources.loaded()))
        candidates = list(map(self._candidate, self._unclaimed))
        choice = matching.choose(described, candidates, trails, lambda line: line in lines())
        if not choice.candidate:
            choice = conversion.by_order(described, candidates) or choice
        if choice.notice:
            run.notice(choice.notice)
        if not (choice.candidate and choice.call):
            self._next_fit += 1
            return self._next_fit - 1, described, None, None, False
        fit = choice.candidate.fit
        with run.progress.spending("restore"):
            position, content = self._newest(fit, _read_whole)
        self._unclaimed = {other: positions for other, positions in self._unclaimed.items() if other > fit}
        return fit, choice.call, position.name, content, choice.edited

    def _candidate(self, fit: int) -> Candidate:
        if fit not in self._candidates:
            position, content = self._newest(fit, checkpoints.read_manifest)
            saved, by_user = content["call"], position.attempt < run.settings.launch
            resized = saved.get("world", run.world) != run.world
            self._candidates[fit] = Candidate(fit, saved, position.end, content.get("stopped", False), by_user, resized)
        return self._candidates[fit]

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


def _read_whole(checkpoint: Path) -> Any:
    content = checkpoints.read_manifest(checkpoint)
    for blob in checkpoints.blobs(content):
        checkpoints.read_blob(checkpoint, blob, keep=False)
    return content


catalog = per_run(Catalog)
