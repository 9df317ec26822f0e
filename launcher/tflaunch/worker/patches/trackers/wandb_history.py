"""The history of one W&B run across attempts: carrying the earlier rows over, and leaving out those that come again.

W&B gathers reports in an open row, which it writes when a report commits it or names a later step.
"""

import base64
import json
from collections.abc import Callable, Iterable
from typing import Any

from wandb.proto.wandb_internal_pb2 import PartialHistoryRequest

from tflaunch.worker.patches.trackers.repeats import Entry, Repeats

TIME = "_timestamp"
W_AND_BS_OWN = (TIME, "_step", "_runtime")

Request = Any


class History:
    def __init__(self, name: str, repeats: Repeats, publish: Callable[[Request], None]) -> None:
        self._name, self._repeats, self._publish = name, repeats, publish
        self._earlier: dict[str, list[Entry]] = {}
        self._last_step = -1  # of the earlier rows
        self._is_last_row_open = False
        self._open_step: int | None = None
        self._open_row: dict[str, Request] = {}  # the newest report of each key in it

    def carry(self, row: Any, *, is_missing: bool, stays_open: bool) -> None:
        """Take note of a row of an earlier attempt, and publish it if the run lacks it. They must come in order."""
        self._last_step, time = row.step.num, _time(row.item)
        for key, value in _values(row.item).items():
            self._earlier.setdefault(key, []).append(Entry(time, row.step.num, value))
        if is_missing:
            request = PartialHistoryRequest(item=[item for item in row.item if _key(item) != "_step"])
            request.step.num, request.action.flush = row.step.num, not stays_open
            self._publish(request)
            self._is_last_row_open = stays_open

    def report(self, request: Request) -> None:
        step = request.step.num if request.HasField("step") else None
        commits = request.action.flush if request.HasField("action") else step is None
        time, values = _time(request.item), _values(request.item)
        repeated = {key for key, value in values.items() if self._is_repeat(key, Entry(time, step, value))}
        if step is not None and step != self._open_step:
            self._open_step, self._open_row = step, {}
        if not repeated or len(repeated) < len(values):
            self._send(rest := _without(request, repeated))
            self._open_row.update(dict.fromkeys(values.keys() - repeated, rest))
            for key in self._open_row:  # a row has the time of its last report
                self._repeats.move(f"{self._name}/{key}", time)
        if commits:
            self._open_step, self._open_row = None, {}

    def mark(self) -> list[str]:
        """The reports in the open row, which a kill would lose."""
        requests = {id(request): request for request in list(self._open_row.values())}.values()
        in_order = sorted(requests, key=lambda request: _time(request.item))
        return [base64.b64encode(request.SerializeToString()).decode() for request in in_order]

    def resume(self, mark: list[str]) -> None:
        """Publish what was in the open row at the checkpoint, unless that row has been written since."""
        for request in (PartialHistoryRequest.FromString(base64.b64decode(text)) for text in mark):
            time, keys = _time(request.item), _values(request.item)
            rows = {key: next((row for row in self._earlier.get(key, []) if row.time >= time), None) for key in keys}
            written = {key: row for key, row in rows.items() if row}
            if request.HasField("step"):
                self._open_step = request.step.num
            else:  # the row is later than this report, and would be taken for the next one
                self._repeats.resume({f"{self._name}/{key}": row.time for key, row in written.items()})
            if len(written) < len(keys):
                self._send(_without(request, set(written)))
            elif not self._is_last_row_open or any(row.step != self._last_step for row in written.values()):
                continue
            self._open_row.update(dict.fromkeys(keys, request))

    def _is_repeat(self, key: str, entry: Entry) -> bool:
        return self._repeats.is_repeat(f"{self._name}/{key}", entry, lambda: self._earlier.get(key, []))

    def _send(self, request: Request) -> None:
        if self._is_last_row_open and not self._open_row and not request.HasField("step"):
            commit = PartialHistoryRequest()
            commit.action.flush = True
            self._publish(commit)
        self._is_last_row_open = False
        self._publish(request)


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
