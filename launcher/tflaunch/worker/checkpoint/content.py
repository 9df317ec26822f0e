"""What a checkpoint's manifest says of a loop. The field names are its keys on disk.

A `Packed` value and the indices in `Variables` refer to the checkpoint's arrays: see `core.packing`.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Generic, NamedTuple, TypeVar

from tflaunch.store.checkpoints import Position
from tflaunch.worker.checkpoint import finite
from tflaunch.worker.checkpoint.stored_arrays import StoredArrays
from tflaunch.worker.checks.guard import Fingerprint
from tflaunch.worker.core.packing import Packed, Variables, unpack
from tflaunch.worker.identity.matching import Call
from tflaunch.worker.step.step import StepState

OF_REPORTS = ("metrics", "callbacks' variables")  # the groups of a fit's variables that only tell of training


@dataclass(kw_only=True)
class Content:
    call: Call
    variables: Variables
    random: Packed  # the state of the global generators
    models: dict[str, Any] = field(default_factory=dict)  # a `Blueprint` of each

    def census(self, arrays: list[Any]) -> finite.Census:
        return finite.census(self.variables, arrays, skipped=OF_REPORTS)


@dataclass(kw_only=True)
class LoopContent(Content):
    """Of a tracked loop, or of a fit of tf-keras."""

    count: int  # its steps, or its epochs
    plain: Packed  # the lists, dicts and generators among its objects
    reports: list[str] = field(default_factory=lambda: list(OF_REPORTS))  # the names of the metrics among them
    sharing: dict[str, Any] = field(default_factory=dict)  # how the calls in a plain loop are cut

    def census(self, arrays: list[Any]) -> finite.Census:
        return finite.census(self.variables, arrays, self.plain, skipped=self.reports)


class DataPosition(NamedTuple):
    first_epoch: int
    epoch: int
    batches: int  # done in `epoch`
    last_batches: int | None  # done in the epoch before, if training was stopped in the midst of that


@dataclass(kw_only=True)
class FitContent(Content):
    """Of a fit of Keras 3."""

    world: int
    position: DataPosition
    length: int | None  # of an epoch, in batches
    last_batch: Fingerprint | None
    stopped: bool  # by a callback
    step: StepState
    rates: list[float | None]  # each optimizer's, as the script made it
    trainable: list[bool]  # for each layer, if a callback has made a new train function
    callbacks: dict[str, dict[str, Packed]]
    paths: list[str]  # of Keras's writers
    rows: dict[str, list[int]] = field(default_factory=dict)  # which rows of each appended log are this run's
    first_random: Packed = None  # the generators when the call was made
    marks: Packed  # and at the start of each epoch
    logs: Packed
    epoch_logs: Packed

    def __post_init__(self) -> None:
        """JSON gives lists for these."""
        self.position, self.step = DataPosition(*self.position), StepState(*self.step)
        self.last_batch = Fingerprint(*self.last_batch) if self.last_batch else None


C = TypeVar("C", bound=Content)


def from_manifest(kind: type[C], manifest: dict[str, Any]) -> C:
    return kind(**{key.name: manifest[key.name] for key in fields(kind) if key.name in manifest})


@dataclass
class Saved(Generic[C]):
    """A checkpoint, read back."""

    position: Position
    content: C
    arrays: StoredArrays  # to be closed once they are restored
    files: dict[str, list[str]]  # the chunks of each file that Keras had written
    edited: bool  # whether the user has changed the code or a setting since

    def unpack(self, packed: Packed) -> Any:
        return unpack(packed, self.arrays)
