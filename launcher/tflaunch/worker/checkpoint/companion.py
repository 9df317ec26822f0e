"""The place where experiment trackers join in checkpoints. It loads no framework, since a script may import them first."""

from dataclasses import dataclass
from typing import Any, Protocol

from tflaunch.worker.core.runtime import per_run


@dataclass(frozen=True)
class Resumption:
    step: int
    begun_epoch: int | None  # the epoch in whose midst the checkpoint was made
    marks: dict[str, Any]


class Companion(Protocol):
    def mark(self) -> dict[str, Any]:
        """What a checkpoint that is captured now must hold, as JSON."""

    def send(self) -> None:
        """Called in the background before a checkpoint counts. What it covers is not reported again."""

    def resume(self, resumption: Resumption) -> None:
        """Training goes on from a checkpoint."""

    def stop(self) -> None:
        """The workers leave, and the script will not reach its end."""


class Seat:
    """Holds the companion. A script may first use a tracker after training has resumed."""

    def __init__(self) -> None:
        self.companion: Companion | None = None
        self._latest: Resumption | None = None

    def take(self, companion: Companion) -> None:
        self.companion = companion
        if self._latest:
            companion.resume(self._latest)

    def mark(self) -> dict[str, Any]:
        return self.companion.mark() if self.companion else self._latest.marks if self._latest else {}

    def resume(self, resumption: Resumption) -> None:
        self._latest = resumption
        if self.companion:
            self.companion.resume(resumption)


seat = per_run(Seat)
