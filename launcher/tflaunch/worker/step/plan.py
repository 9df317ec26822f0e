"""How a step is shared out among the workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Way(IntEnum):
    ROWS = 1  # the whole step runs on this worker's rows
    CALLS = 2  # the step sees the whole batch, and only its calls of models and layers are cut
    WHOLE = 3  # nothing is cut


class CannotCut(Exception):
    """The step does something that the way taken cannot share out."""


@dataclass
class CutPlan:
    """What the check has learned about a step. Checkpoints hold it, so each field needs a default.

    Layers are named as `layer_keys` names them.
    """

    in_blocks: bool = False  # whether a draw for k times the rows is k batches end to end, or k values for each row
    fixed: list[list[int]] = field(default_factory=list)  # shapes of draws whose first dimension is not the batch
    # For each table with a shared lookup: its place among the weights, and for each gradient which lookups are shared.
    lookups: list[Any] | None = None
    summed: list[str] = field(default_factory=list)  # the added losses that are sums over rows
    whole_loss: bool = False  # whether the compiled loss is given all workers' rows
    by_calls: bool = False
    whole_layers: list[str] = field(default_factory=list)  # those that mix rows
    rowless: list[str] = field(default_factory=list)  # inputs and outputs of layers whose first dimension is not rows
    uncut: bool = False
    cause: str = ""  # why the way is not the first
    checks: int = 0  # how many of the checks that were due it has passed
    validation: dict[str, Any] = field(default_factory=dict)  # of a training: the plan of its validation

    @property
    def way(self) -> Way:
        return Way.WHOLE if self.uncut else Way.CALLS if self.by_calls else Way.ROWS

    @property
    def signature(self) -> str:
        """All that a trace depends on."""
        of_rows = self.in_blocks, self.fixed, self.lookups or [], self.summed, self.whole_loss
        return repr((self.way, of_rows, self.whole_layers, self.rowless))

    def lowered(self, way: Way, cause: str) -> "CutPlan":
        """The plan that a lower way begins with."""
        by_calls, uncut = way == Way.CALLS, way == Way.WHOLE
        return CutPlan(by_calls=by_calls, uncut=uncut, cause=cause, checks=self.checks, validation=self.validation)


def layer_keys(model: Any) -> Callable[[Any], str]:
    """Gives each layer a name that is the same in every attempt. Those outside the model go by their class alone."""
    places = {id(layer): place for place, layer in enumerate(model._flatten_layers())}
    return lambda layer: f"{type(layer).__name__}#{places.get(id(layer), '')}"
