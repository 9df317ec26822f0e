"""The options of `up` as keywords of `launch`, with Python's values beside the command line's texts."""

import difflib
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, get_args, get_type_hints

from tflaunch.config.values import check_path
from tflaunch.errors import UsageError, value_of
from tflaunch.runs.flags import Flags


class Options(TypedDict, total=False):
    cluster: str | os.PathLike[str] | None
    python: str | os.PathLike[str] | None
    gpus: str | Sequence[int] | None
    collectives: str | None
    shares: str | Sequence[int] | None
    compress: str | None
    cores: int | None
    name: str | None
    max_restarts: int | None
    min_workers: int | None
    hang_timeout: str | float | None
    checkpoint_every: str | None
    seed: int | None
    env: Mapping[str, object] | Sequence[str] | None
    raw: bool
    input: str | None
    no_guard: bool
    no_gradient_check: bool
    local_batchnorm: bool
    allow_untested_keras: bool


def flags(script: str, args: list[str], workers: int | None, options: Mapping[str, Any]) -> Flags:
    for key in options.keys() - Options.__annotations__:
        close = difflib.get_close_matches(key, ["workers", "args", *Options.__annotations__], 1)
        raise UsageError(f"launch() has no keyword {key!r}." + "".join(f" Did you mean {one!r}?" for one in close))
    given = {"workers": workers, **options}
    return Flags(script, args, **{key: checked(key, value) for key, value in given.items() if value is not None})


def checked(key: str, value: Any) -> Any:
    """The value as the command line would have parsed it."""
    kinds, option = get_args(get_type_hints(Flags, include_extras=True)[key])[:2]
    with value_of(key):
        if kinds is bool:
            if not isinstance(value, bool):
                raise ValueError(f"{value!r} is neither True nor False.")
            return value
        if int in get_args(kinds):
            return _count(value, option.min, option.max)
        if Path in get_args(kinds):
            return Path(check_path(str(value)))
    if key == "env":
        if isinstance(value, Mapping):
            return [f"{name}={text}" for name, text in value.items()]
        return [value] if isinstance(value, str) else list(value)
    if key == "hang_timeout" and isinstance(value, numbers.Real):
        return f"{value:f}s"
    return (",".join(map(str, value)) or "none") if isinstance(value, list | tuple | range) else str(value)


def sequence(args: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise UsageError("args: give a list or a tuple, as in args=['--epochs', 5] or args=(x,).")
    return tuple(args)


def _count(value: Any, least: int, most: int | None) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= (most or math.inf)
    ):
        raise ValueError(f"{value!r} is not a whole number from {least}" + (f" to {most}." if most else " up."))
    return int(value)
