"""Reading back the settings that are stored with a run. A damaged file is an error that names it."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from tflaunch.config.config import RunConfig
from tflaunch.errors import Damaged
from tflaunch.store.paths import RunPaths

T = TypeVar("T")


def config(paths: RunPaths) -> RunConfig:
    remedy = "It held the run's settings. Restore it from a copy, or start a new run with `tflaunch up`"
    with suppress(FileNotFoundError):
        return load(paths.config, RunConfig.from_json, RunConfig, remedy)
    raise Damaged(f"{paths.config} is missing. {remedy}.")


def env(paths: RunPaths) -> dict[str, str]:
    remedy = 'Write the run\'s variables into it, as {"NAME": "value"}, or {} if it had none'
    with suppress(FileNotFoundError):
        return load(paths.env, json.loads, dict[str, str], remedy)
    raise Damaged(f"{paths.env} is missing. {remedy}.")


def load(path: Path, parse: Callable[[bytes], T], kind: Any, remedy: str) -> T:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if _fits(value := parse(path.read_bytes()), kind):
            return value
    raise Damaged(f"{path} is empty or damaged. {remedy}.")


def _fits(value: Any, kind: Any) -> bool:
    """By the annotations. pydantic would refuse the surrogates that stand for a path's or an argument's odd bytes."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return all(_fits(getattr(value, name), part) for name, part in get_type_hints(kind).items())
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, parts[1]) for item in value.values())
    if origin is list:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if origin is tuple:
        return isinstance(value, list | tuple) and len(value) == len(parts) and all(map(_fits, value, parts))
    if origin is Literal:
        return value in parts
    return kind is Any or isinstance(value, int | float if kind is float else kind)
