"""Copying checkpoints between the supervisor's folder and a host's. Both ends run one of these.

    offer -> want -> blob ... -> seal -> taken

One checkpoint travels at a time, and only the newest of each `fit`, so a slow link skips some and never falls behind.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tflaunch.store import checkpoints, transfer
from tflaunch.store.checkpoints import Position
from tflaunch.wire.protocol import Message

MESSAGES = ("offer", "want", "blob", "seal", "taken")


class Mirror:
    def __init__(
        self,
        folder: Path,
        keep: int,
        send: Callable[[Message], None],
        outbox: transfer.Outbox,
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._keep, self._send, self._outbox, self._warn = folder, keep, send, outbox, warn
        self._offered: set[Position] = set()
        self._outgoing: Path | None = None
        self._incoming: tuple[checkpoints.Draft, Position, Message] | None = None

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
        self._send({"type": "offer", "name": position.name, "content": content})

    def handle(self, message: Message) -> None:
        try:
            getattr(self, "_on_" + message["type"])(message)
        except (OSError, checkpoints.Damaged) as error:
            self._warn(
                f"cannot keep a copy of a checkpoint in {self._folder}: {getattr(error, 'strerror', None) or error}"
            )
            self._finish_receiving()

    def _on_offer(self, message: Message) -> None:
        position = Position.parse(message["name"])
        if not position or any(own.fit == position.fit and own >= position for own in checkpoints.scan(self._folder)):
            self._send({"type": "taken"})
            return
        self._offered.add(position)
        draft = checkpoints.Draft(self._folder)
        self._incoming = draft, position, message["content"]
        self._send(
            {"type": "want", "blobs": [name for name in checkpoints.blobs(message["content"]) if not draft.reuse(name)]}
        )

    def _on_want(self, message: Message) -> None:
        def blobs(folder: Path) -> Iterator[Message]:
            with suppress(OSError):  # the receiver finds what is missing
                for name in message["blobs"]:
                    yield from transfer.chunks(transfer.inside(folder, name), "blob", name)
            yield {"type": "seal"}

        if self._outgoing:
            self._outbox.add(blobs(self._outgoing))

    def _on_blob(self, message: Message) -> None:
        if self._incoming:
            try:
                if transfer.receive(self._incoming[0].path, message):
                    checkpoints.check_blob(self._incoming[0].path, message["name"])
            except (OSError, checkpoints.Damaged):
                shutil.rmtree(self._incoming[0].path, ignore_errors=True)  # reported at the seal

    def _on_seal(self, message: Message) -> None:
        if self._incoming:
            draft, position, content = self._incoming
            if not all((draft.path / name).exists() for name in checkpoints.blobs(content)):
                raise checkpoints.Damaged("it is damaged, or the disk is full")
            draft.commit(position, content)
            checkpoints.prune(self._folder, self._keep)
            self._finish_receiving()

    def _finish_receiving(self) -> None:
        self._drop_incoming()
        self._send({"type": "taken"})

    def _on_taken(self, message: Message) -> None:
        self._drop_outgoing()
        self.push()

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


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
