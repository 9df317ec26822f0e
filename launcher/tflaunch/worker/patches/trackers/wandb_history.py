"""The history of one W&B run across attempts: carrying the earlier rows over, and leaving out those that come again.

W&B gathers reports in an open row, which it writes when a report commits it or names a later step.
"""

import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from wandb.proto.wandb_internal_pb2 import PartialHistoryRequest

from tflaunch.worker.patches.trackers.repeats import Entry, Repeats

TIME = "_timestamp"
W_AND_BS_OWN = (TIME, "_step", "_runtime")

Request = Any


@dataclass
class Row:
    """What the script has reported since it last closed a row."""

    step: int | None = None
    time: float = 0.0
    items: dict[str, list[Any]] = field(default_factory=dict)  # the newest of each key
    repeats: dict[str, Entry] = field(default_factory=dict)  # what an earlier attempt has recorded for a key


class History:
    def __init__(self, name: str, repeats: Repeats, publish: Callable[[Request], None]) -> None:
        self._name, self._repeats, self._publish = name, repeats, publish
        self._earlier: dict[str, list[Entry]] = {}
        self._reopened: int | None = None  # the step of an earlier row that is open again, for the script to complete
        self._row = Row()

    def carry(self, row: Any, *, is_missing: bool, stays_open: bool) -> None:
        """Take note of a row of an earlier attempt, and publish it if the run lacks it. They must come in order."""
        time = _time(row.item)
        for key, value in _values(row.item).items():
            self._earlier.setdefault(key, []).append(Entry(time, row.step.num, value))
        if is_missing:
            request = PartialHistoryRequest(item=[item for item in row.item if _key(item) != "_step"])
            request.step.num, request.action.flush = row.step.num, not stays_open
            self._publish(request)
            self._reopened = row.step.num if stays_open else None

    def report(self, request: Request) -> None:
        step = request.step.num if request.HasField("step") else None
        if step is not None and step != self._row.step:
            self._close_row()
            self._row.step = step
        row = self._row
        row.time = _time(request.item)
        for key, value in _values(request.item).items():
            if key not in row.items and (old := self._match(key, Entry(row.time, step, value))):
                row.repeats[key] = old
            row.items[key] = [item for item in request.item if _key(item) == key]
        if not row.items or row.items.keys() - self._written():
            self._send(_without(request, self._written()))
        if request.action.flush if request.HasField("action") else step is None:
            self._close_row()

    def mark(self) -> str:
        """The open row as one report. The times that a checkpoint holds are those from before this row."""
        if not self._row.items:
            return ""
        request = PartialHistoryRequest(item=[item for items in list(self._row.items.values()) for item in items])
        request.item.add(key=TIME, value_json=json.dumps(self._row.time))
        request.action.flush = False
        if self._row.step is not None:
            request.step.num = self._row.step
        return base64.b64encode(request.SerializeToString()).decode()

    def resume(self, mark: str) -> None:
        """Report again what was in the open row at the checkpoint, in place of what is in it now."""
        for key in self._row.items:
            self._repeats.rewind(self._metric(key))
        self._row = Row()
        if mark:
            self.report(PartialHistoryRequest.FromString(base64.b64decode(mark)))

    def _metric(self, key: str) -> str:
        return f"{self._name}/{key}"

    def _match(self, key: str, entry: Entry) -> Entry | None:
        return self._repeats.match(self._metric(key), entry, lambda: self._earlier.get(key, []))

    def _written(self) -> set[str]:
        """The keys of the script's row that W&B holds in a closed one."""
        return {key for key, old in self._row.repeats.items() if old.step != self._reopened}

    def _send(self, request: Request) -> None:
        is_in_reopened = request.HasField("step") or self._row.repeats.keys() - self._written()
        if self._reopened is not None and not is_in_reopened:
            self._publish(PartialHistoryRequest(action={"flush": True}))
            self._reopened = None
        self._publish(request)

    def _close_row(self) -> None:
        row, written = self._row, self._written()
        for key in row.items:  # a row has the time of its last report
            self._repeats.move(self._metric(key), row.repeats[key].time if key in written else row.time)
        if row.items.keys() - written and (row.step is None or row.step >= (self._reopened or 0)):
            self._reopened = None
        self._row = Row()


def _key(item: Any) -> str:
    return str(item.key or item.nested_key[0])


def _time(items: Iterable[Any]) -> float:
    return next((_number(item) or 0.0 for item in items if _key(item) == TIME), 0.0)


def _number(item: Any) -> float | None:
    if len(item.nested_key) > 1 or item.value_json[:1] in ("", "{", "[", '"'):
        return None
    value = json.loads(item.value_json)
    return None if value is None else float(value)


def _values(items: Iterable[Any]) -> dict[str, float | None]:
    return {_key(item): _number(item) for item in items if _key(item) not in W_AND_BS_OWN}


def _without(request: Request, keys: set[str]) -> Request:
    if not keys:
        return request
    rest = PartialHistoryRequest()
    rest.CopyFrom(request)
    del rest.item[:]
    rest.item.extend(item for item in request.item if _key(item) not in keys)
    return rest
