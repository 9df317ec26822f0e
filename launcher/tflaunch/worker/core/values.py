"""Making what a script hands us fit for a message. Nothing here raises, whatever the value."""

import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from tflaunch import text

MAX_METRICS = 40
MAX_NAME = 200
MAX_COUNT = 2**63


class Verbatim(dict[str, Any]):
    """JSON of our own making, which `plain` leaves as it is, with its lists."""


def scalars(logs: Any) -> dict[str, float]:
    """The first few among some logs, and always the loss."""
    found = {}
    items: list[Any] = []
    with suppress(Exception):
        if isinstance(logs, Mapping):
            items += islice(logs.items(), MAX_METRICS)
            items += [("loss", logs["loss"])] if "loss" in logs else []
    for key, value in items:
        with suppress(Exception):
            found[text.printable(str(key))[:MAX_NAME]] = float(value)
    return found


def numbers(logs: Any) -> dict[str, float | None]:
    """The scalars among some logs, as JSON can carry them."""
    return {key: float(f"{number:.7g}") if math.isfinite(number) else None for key, number in scalars(logs).items()}


def words(value: Any) -> str:
    try:
        return str(value)
    except Exception:
        return f"<a {type(value).__name__} whose str() fails>"


def plain(value: Any) -> Any:
    """A field of a message in JSON's own types, with None for what has no such form."""
    if value is None or isinstance(value, bool | str | Verbatim):
        return value
    if type(value) is dict:
        return {words(key): plain(item) for key, item in value.items()}
    with suppress(Exception):
        count = operator.index(value)
        return count if abs(count) < MAX_COUNT else None
    with suppress(Exception):
        number = float(value)
        return number if math.isfinite(number) else None
    return None
