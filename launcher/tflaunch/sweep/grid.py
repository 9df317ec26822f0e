"""What a sweep varies, and the settings that this gives each point."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tflaunch.config import values
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError, value_of

MAX_POINTS = 1000
MAX_CORES = 4096

_EXAMPLES = {"env": "PRECISION=low,high", "arg": "batch-size=32,128"}


@dataclass
class Axis:
    kind: str  # workers, cores, env or arg
    name: str
    values: list[str]

    @property
    def key(self) -> str:
        """Its column in the files. A variable or an argument may well be named `workers` too."""
        return f"{self.kind}.{self.name}" if self.kind in _EXAMPLES else self.kind

    @property
    def option(self) -> str:
        """How a script argument is spelled."""
        return self.name if self.name.startswith("-") else f"--{self.name}"

    @property
    def placeholder(self) -> str:
        return f"{{{self.name}}}"


@dataclass
class Point:
    number: int  # counted from 1
    choices: list[tuple[Axis, str]]

    @property
    def label(self) -> str:
        return " ".join(f"{axis.name}={value}" for axis, value in self.choices)

    @property
    def environment(self) -> dict[str, str]:
        return {axis.name: value for axis, value in self.choices if axis.kind == "env"}

    def count(self, kind: str) -> int | None:
        return next((int(value) for axis, value in self.choices if axis.kind == kind), None)

    def configure(self, base: RunConfig) -> RunConfig:
        workers, cores = self.count("workers") or base.workers, self.count("cores") or base.cores
        return replace(base, workers=workers, cores=cores, args=self._arguments(base.args))

    def _arguments(self, given: list[str]) -> list[str]:
        filled: dict[str, str] = {}
        added: list[str] = []
        for axis, value in self.choices:
            if axis.kind != "arg":
                continue
            if any(axis.placeholder in word for word in given):
                filled[axis.placeholder] = value
            elif value.startswith("-") and axis.option.startswith("--"):
                added.append(f"{axis.option}={value}")  # on its own, argparse would take -1e-3 for an option
            else:
                added += [axis.option, value]
        words = [re.sub(r"\{[^{}]*\}", lambda match: filled.get(match[0], match[0]), word) for word in given]
        end = given.index("--") if "--" in given else len(given)
        return [*words[:end], *added, *words[end:]]


def points(axes: Sequence[Axis]) -> list[Point]:
    """The last axis changes fastest."""
    combinations = itertools.product(*([(axis, value) for value in axis.values] for axis in axes))
    return [Point(number, list(choices)) for number, choices in enumerate(combinations, start=1)]


def parse(workers: Sequence[str], cores: Sequence[str], env: Sequence[str], args: Sequence[str]) -> list[Axis]:
    """From the flags as typed. A flag that is repeated for one axis adds to its values."""
    axes = [
        *_counts("workers", workers, values.MAX_WORKERS),
        *_counts("cores", cores, MAX_CORES),
        *_named("env", env),
        *_named("arg", args),
    ]
    if not axes:
        raise UsageError("there is nothing to vary. Give --workers, --cores, --env-grid or --arg-grid a list like 1,2.")
    if (size := math.prod(len(axis.values) for axis in axes)) > MAX_POINTS:
        raise UsageError(f"the grid has {size:,} points, and a sweep takes at most {MAX_POINTS:,}. Give fewer values.")
    return axes


def parse_parallel(given: str) -> int | None:
    """None for `auto`."""
    if given.strip() == "auto":
        return None
    try:
        return values.parse_count(given, 1, MAX_POINTS)
    except ValueError:
        raise UsageError(
            f"--parallel: {values.quoted(given)} is not auto or a number from 1 to {MAX_POINTS:,}."
        ) from None


def parse_best(given: str) -> tuple[str, str]:
    metric, _, direction = (part.strip() for part in given.rpartition(":"))
    if not metric or direction.lower() not in ("min", "max"):
        raise UsageError(
            f"--best: {values.quoted(given)} is not a metric with :min or :max. Write it like val_loss:min."
        )
    return metric, direction.lower()


def refuse_fixed(axes: Sequence[Axis], env: Sequence[str], args: Sequence[str]) -> None:
    """What the grid varies must not also be given one value, for it is not clear which of the two would hold."""
    for axis in axes:
        if axis.kind == "env" and axis.name in (entry.partition("=")[0] for entry in env):
            raise UsageError(f"{axis.name} is given to both --env and --env-grid. Remove one of them.")
        placed = any(axis.placeholder in word for word in args)
        if axis.kind == "arg" and not placed and axis.option in (word.partition("=")[0] for word in args):
            raise UsageError(f"--arg-grid varies {axis.option}, so remove it from the script's arguments.")


def _counts(kind: str, lists: Sequence[str], highest: int) -> Iterator[Axis]:
    flag = f"--{kind}"
    with value_of(flag):
        counts = [str(values.parse_count(item, 1, highest)) for given in lists for item in _split(flag, given)]
    if counts:
        yield Axis(kind, kind, _distinct(flag, counts))


def _named(kind: str, entries: Sequence[str]) -> Iterator[Axis]:
    flag = f"--{kind}-grid"
    lists: dict[str, list[str]] = {}
    for entry in entries:
        name, has_values, given = entry.partition("=")
        if not has_values:
            raise UsageError(f"{flag}: {values.quoted(entry)} has no values. Write it like {_EXAMPLES[kind]}.")
        with value_of(flag):
            name = values.check_env_key(name) if kind == "env" else _check_option(name)
        lists.setdefault(name, []).extend(_split(f"{flag} {name}", given))
    return (Axis(kind, name, _distinct(f"{flag} {name}", items)) for name, items in lists.items())


def _check_option(name: str) -> str:
    if not re.fullmatch(r"-{0,2}\w[\w.-]*", name):
        raise ValueError(f"{values.quoted(name)} cannot name an argument. Write it like {_EXAMPLES['arg']}.")
    return name.removeprefix("--")


def _split(flag: str, given: str) -> list[str]:
    items = [re.sub(r"\\([\\,])", r"\1", item) for item in re.findall(r",((?:\\[\\,]|[^,])*)", "," + given)]
    if not all(item.strip() for item in items):
        raise UsageError(f"{flag}: {values.quoted(given)} has an empty value. Put one comma between values, no space.")
    return [item.strip() for item in items]


def _distinct(flag: str, items: Iterable[str]) -> list[str]:
    counts = Counter(items)
    for item, count in counts.items():
        if count > 1:
            raise UsageError(f"{flag}: {values.quoted(item)} is listed twice. List each value once.")
    return list(counts)
