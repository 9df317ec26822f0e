"""What tflaunch asks of an experiment tracker, and which part this worker has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from tflaunch.worker.core.runtime import run

Outcome = Literal["failed", "stopped"]


class Adapter(ABC):
    """The chief's runs in one tracker."""

    name: str

    @abstractmethod
    def send(self) -> None:
        """Return once all that was reported would outlast a kill. Called in a thread of its own."""

    @abstractmethod
    def end(self, outcome: Outcome) -> None:
        """Close the open runs, since the script will not. Called in a thread of its own."""

    def mark(self) -> Any:
        """What a checkpoint must hold, as JSON, beyond how far each metric has come."""
        return None

    def resume(self, mark: Any) -> None:  # noqa: B027
        """Training goes on from the checkpoint that holds `mark`."""


def records() -> bool:
    return run.is_chief and not run.is_verifying


def pretends() -> bool:
    return not records()


def in_worker(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Leave a process that the script has forked to the tracker. No checkpoint knows how far it has come."""

    def choose(original: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if run.reporter.is_worker else original(*args, **kwargs)

    return choose
