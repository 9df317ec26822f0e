"""Copying checkpoints between the supervisor's folder and a host's. Both ends run one of these.

    offer -> want -> blob ... -> seal -> taken

One checkpoint travels at a time, and only the newest of each `fit`, so a slow link skips some and never falls behind.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.store import checkpoints, transfer
from tflaunch.store.checkpoints import Position
from tflaunch.wire.messages import BlobChunk, Copying, CopyOffer


class Mirror:
    def __init__(
        self,
        folder: Path,
        keep: int,
        send: Callable[[Copying], None],
        stream: Callable[[Iterator[Copying]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._keep, self._send, self._stream, self._warn = folder, keep, send, stream, warn
        self._offered: set[Position] = set()
        self._outgoing: Path | None = None
        self._incoming: tuple[checkpoints.Draft, Position, CopyOffer] | None = None

    @property
    def is_sending(self) -> bool:
        return self._outgoing is not None

    def push(self) -> None:
        newest = {position.fit: position for position in checkpoints.scan(self._folder)}
        for position in (position for position in newest.values() if position not in self._offered):
            if self.is_sending:
                return
            self._offered.add(position)
            with suppress(OSError, checkpoints.Damaged, checkpoints.TooNew):
                self._offer(position)

    def _offer(self, position: Position) -> None:
        # Links keep the blobs while the checkpoint itself is pruned.
        pinned = Path(tempfile.mkdtemp(prefix=checkpoints.OUTGOING, dir=self._folder))
        try:
            for path in (self._folder / position.name).iterdir():
                _link_or_copy(path, pinned / path.name)
            content = checkpoints.read_manifest(pinned)
        except BaseException:
            shutil.rmtree(pinned, ignore_errors=True)
            raise
        self._outgoing = pinned
        void_fits = checkpoints.void_fits(self._folder)
        self._send({"type": "offer", "name": position.name, "content": content, "void_fits": void_fits})

    def handle(self, message: Copying) -> None:
        try:
            match message["type"]:
                case "offer":
                    self._answer(message)
                case "want" if self._outgoing:
                    self._stream(_blobs(self._outgoing, message["blobs"]))
                case "blob" if self._incoming:
                    _store_blob(self._incoming[0].path, message)
                case "seal" if self._incoming:
                    self._commit(*self._incoming)
                case "taken":
                    self._drop_outgoing()
                    self.push()
        except (OSError, checkpoints.Damaged) as error:
            reason = getattr(error, "strerror", None) or error
            self._warn(f"cannot keep a copy of a checkpoint in {self._folder}: {reason}")
            self._finish_receiving()

    def _answer(self, offer: CopyOffer) -> None:
        position = Position.parse(offer["name"])
        checkpoints.mark_void(self._folder, offer["void_fits"])
        if not position or not self._wants(position):
            self._send({"type": "taken"})
            return
        self._offered.add(position)
        draft = checkpoints.Draft(self._folder)
        self._incoming = draft, position, offer
        missing = [name for name in checkpoints.blobs(offer["content"]) if not draft.reuse(name)]
        self._send({"type": "want", "blobs": missing})

    def _wants(self, position: Position) -> bool:
        has_it = any(own.fit == position.fit and own >= position for own in checkpoints.scan(self._folder))
        return not has_it and position.fit not in checkpoints.void_fits(self._folder)

    def _commit(self, draft: checkpoints.Draft, position: Position, offer: CopyOffer) -> None:
        if not all((draft.path / name).exists() for name in checkpoints.blobs(offer["content"])):
            raise checkpoints.Damaged("it is damaged, or the disk is full")
        draft.commit(position, offer["content"])
        checkpoints.prune(self._folder, self._keep)
        self._finish_receiving()

    def _finish_receiving(self) -> None:
        self._drop_incoming()
        self._send({"type": "taken"})

    def _drop_incoming(self) -> None:
        if self._incoming:
            shutil.rmtree(self._incoming[0].path, ignore_errors=True)
        self._incoming = None

    def _drop_outgoing(self) -> None:
        if self._outgoing:
            shutil.rmtree(self._outgoing, ignore_errors=True)
        self._outgoing = None

    def close(self) -> None:
        self._drop_incoming()
        self._drop_outgoing()


def _blobs(folder: Path, names: list[str]) -> Iterator[Copying]:
    with suppress(OSError):  # the receiver finds what is missing
        for name in names:
            for chunk in transfer.chunks(transfer.inside(folder, name), name):
                yield {"type": "blob", **chunk}
    yield {"type": "seal"}


def _store_blob(draft: Path, chunk: BlobChunk) -> None:
    try:
        if transfer.receive(draft, chunk):
            checkpoints.read_blob(draft, chunk["name"], keep=False)
    except (OSError, checkpoints.Damaged):
        shutil.rmtree(draft, ignore_errors=True)  # reported at the seal


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
