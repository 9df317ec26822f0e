"""The epoch with the lowest loss. The curves cannot tell it, since a long one is averaged down."""

import math
from dataclasses import dataclass

MONITORED = ("val_loss", "loss")  # the first that a call reports counts


@dataclass(frozen=True, slots=True)
class Record:
    epoch: int  # as its call of `fit` counts
    overall: int  # counted over all calls
    value: float


class BestEpochs:
    """Keeps each epoch that beat all before it in its call, because a recovery may take the latest ones back."""

    def __init__(self) -> None:
        self._records: dict[int, dict[str, list[Record]]] = {}  # by call and metric
        self._latest = 0

    def note(self, fit: int, epoch: int, overall: int, metrics: dict[str, float | None]) -> None:
        self.rewind(overall)
        self._latest = overall
        for name in MONITORED:
            if (value := metrics.get(name)) is not None and math.isfinite(value):
                records = self._records.setdefault(fit, {}).setdefault(name, [])
                if not records or value < records[-1].value:
                    records.append(Record(epoch, overall, value))

    def rewind(self, overall: int) -> None:
        """Forget everything from this epoch on."""
        for by_metric in self._records.values() if overall <= self._latest else ():
            for records in by_metric.values():
                while records and records[-1].overall >= overall:
                    records.pop()

    def by_call(self) -> list[tuple[str, Record]]:
        """For each call that has a loss, in their order: the metric, and its best epoch."""
        named = ([(name, one[name][-1]) for name in MONITORED if one.get(name)] for one in self._records.values())
        return sorted((found[0] for found in named if found), key=lambda pair: pair[1].overall)

    def overall(self) -> tuple[str, Record] | None:
        return min(self.by_call(), key=lambda pair: (MONITORED.index(pair[0]), pair[1].value), default=None)
