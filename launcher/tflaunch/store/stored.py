"""Dataclasses that are stored as JSON, such as a run's settings. A damaged file is an error that names it."""

import json
from dataclasses import asdict, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from tflaunch.config.run import FORMAT, RunConfig
from tflaunch.errors import DamagedFile, UsageError
from tflaunch.store.files import write_atomically
from tflaunch.store.paths import RunPaths

T = TypeVar("T")


def config(paths: RunPaths) -> RunConfig:
    remedy = "It held the run's settings. Restore it from a copy, or start a new run with `tflaunch up`"
    if not (found := load(paths.config, RunConfig, remedy, FORMAT)).hosts:
        raise DamagedFile(f"{paths.config} is empty or damaged. {remedy}.")
    return found


def env(paths: RunPaths) -> dict[str, str]:
    remedy = 'Write the run\'s variables into it, as {"NAME": "value"}, or {} if it had none'
    return load(paths.env, dict[str, str], remedy)


def save(path: Path, record: Any, **more: int) -> None:
    write_atomically(path, json.dumps({**more, **asdict(record)}).encode())


def load(path: Path, kind: type[T], remedy: str, newest_format: int | None = None) -> T:
    try:
        data = json.loads(path.read_bytes())
        if newest_format and data.pop("format") > newest_format:
            raise UsageError(f"{path} was written by a newer tflaunch. Upgrade tflaunch to open it.")
        return _build(data, kind)
    except FileNotFoundError:
        raise DamagedFile(f"{path} is missing. {remedy}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DamagedFile(f"{path} is empty or damaged. {remedy}.") from None


def _build(value: Any, kind: Any) -> Any:
    """The value as its annotation has it. Importing pydantic for this would add 0.2 s to every supervisor's start."""
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _build(item, hints[name]) for name, item in value.items()})
    if origin in (Union, UnionType):  # always with None
        return None if value is None else _build(value, parts[0])
    if origin is dict:
        return {key: _build(item, parts[1]) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_build(item, parts[0]) for item in value]
    if origin is tuple and isinstance(value, list):
        return tuple(_build(*pair) for pair in zip(value, parts, strict=True))
    if kind is Any or isinstance(value, int | float if kind is float else kind):
        return value
    raise TypeError(kind)
