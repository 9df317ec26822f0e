"""Reading the events in a pod's output. The pod may run another version, and a bad event must not spoil the journal."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from tflaunch.store.summary import ENDED, Event
from tflaunch.wire.protocol import EVENT_MARK

MARKER = EVENT_MARK.encode()

Check = Callable[[Any], bool]


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _or_none(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _one_of(*words: str) -> Check:
    return lambda value: value in words


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _metrics(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_or_none(_number), value.values()))


def _shape(required: dict[str, Check], **optional: Check) -> Check:
    checks = {**required, **optional}
    return lambda value: (
        isinstance(value, dict)
        and value.keys() >= required.keys()
        and all(check(value[key]) for key, check in checks.items() if key in value)
    )


_MEASURES = dict.fromkeys(("step_time", "wait_time", "cpu", "memory"), _or_none(_number))
_ROW = _shape({"rank": _count}, step=_count, **_MEASURES)
_SHAPES = {
    "log": _shape({"attempt": _count, "rank": _count}),
    "attempt": _shape({"attempt": _count, "restart": lambda value: value in (0, 1), "hosts": _list_of(_text)}),
    "state": _shape({"state": _one_of("starting", "running", "recovering", *ENDED)}, message=_text),
    "worker": _shape({"rank": _count, "state": _text}, pid=_or_none(_count)),
    "progress": _shape(
        {"workers": _list_of(_ROW)},
        step=_count,
        samples=_count,
        training_time=_number,
        metrics=_metrics,
        **dict.fromkeys(("total_steps", "epoch", "epochs"), _or_none(_count)),
    ),
    "epoch": _shape({"epoch": _count, "step": _count, "metrics": _metrics}, fit=_count),
    "checkpoint": _shape({"step": _count}),
    "resumed": _shape({"step": _count}),
    "notice": _shape({"message": _text}, level=_text),
    "file": _shape({"path": _text}),
    "tracker": _shape({"name": _text, "id": _text}),
    "failure": _shape(
        {"attempt": _count, "rank": _or_none(_count), "host": _or_none(_text)}
        | dict.fromkeys(("kind", "message", "detail"), _text)
    ),
}
_ANY = _shape({"type": _one_of(*_SHAPES)}, time=_number, attempt=_count, message=_text, detail=_text)


def parse(line: bytes) -> Event | None:
    if not line.startswith(MARKER):
        return None
    try:
        event = json.loads(line[len(MARKER) :], parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None
    is_valid = _ANY(event) and _SHAPES[event["type"]](event) and "self" not in event
    return event if is_valid and ("training_time" in event or not event.get("samples")) else None


def is_echoed(event: Event) -> bool:
    """Whether rank 0 also says it in words, for those who read the pod's log."""
    return event["type"] in ("attempt", "resumed", "notice", "failure") or (
        event["type"] == "state" and event["state"] in ENDED
    )


def ranks(event: Event) -> list[int]:
    """The workers that the journal must know of before it can take this event."""
    if event["type"] == "progress":
        return [row["rank"] for row in event["workers"]]
    return [event["rank"]] if event["type"] == "worker" else []
