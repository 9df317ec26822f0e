"""Pydantic's findings, reworded to name the key and the likely fix."""

import difflib
import typing
from collections.abc import Mapping
from typing import Any

from tflaunch.config.document import Location, quoted_key
from tflaunch.config.fields import LocatedError, Section
from tflaunch.config.model import Spec

_EXPECTED = {
    "bool_parsing": "expected true or false.",
    "bool_type": "expected true or false.",
    "dict_type": 'expected indented "name: value" lines, with a space after each colon.',
    "list_type": 'expected a list. Start each entry with "- ".',
}


def explain(finding: Mapping[str, Any]) -> tuple[Location, str]:
    """Where in the file one of `ValidationError.errors()` lies, and what to tell the user."""
    location: Location = tuple(finding["loc"])
    kind = finding["type"]
    if kind == "extra_forbidden":
        return location, _unknown_key(location[:-1], str(location[-1]))
    if kind == "missing":
        return location, f'{_path(location[:-1])} has no "{location[-1]}". Add one.'
    if kind == "value_error":
        error = finding["ctx"]["error"]
        location += error.location if isinstance(error, LocatedError) else ()
        problem = str(error)
    elif kind == "model_type":
        keys = ", ".join(_section_at(location).model_fields)
        problem = f'expected "key: value" lines, with a space after each colon. The keys are {keys}.'
    else:
        problem = _EXPECTED.get(kind, f"{finding['msg']}.")
    return location, f"{_path(location)}: {problem}" if location else problem


def _path(location: Location) -> str:
    # In `env: {A: x,y}` the tail of a value turns into a key, so not even a key under env is shown.
    if location[:1] == ("env",):
        return "env"
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}" if step.isidentifier() else f"[{quoted_key(step)}]"
        for step in location
    )
    return "".join(steps).removeprefix(".")


def _unknown_key(parent: Location, key: str) -> str:
    under = f" under {_path(parent)}" if parent else ""
    return f"unknown key {quoted_key(key)}{under}. {_suggestion(_section_at(parent), key)}"


def _suggestion(section: type[Section], key: str) -> str:
    if ":" in key:
        return "Put a space after the colon."
    known = list(section.model_fields)
    spelled = key.lower().replace("-", "_")
    if spelled.startswith("no_") and spelled[3:] in known:  # as the flag is spelled
        return f'Write "{spelled[3:]}: false".'
    homes = [] if spelled in known else _homes(spelled)
    if homes:
        return f"It belongs {' or '.join(homes)}. Check its indent."
    if close := difflib.get_close_matches(spelled, known, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"The keys here are {', '.join(known)}."


def _homes(key: str) -> list[str]:
    if key in Spec.model_fields:
        return ["at the top level"]
    sections = {name: _section_in(field.annotation) for name, field in Spec.model_fields.items()}
    return [f'under "{name}"' for name, section in sections.items() if section and key in section.model_fields]


def _section_at(location: Location) -> type[Section]:
    section: type[Section] = Spec
    for step in location:
        if isinstance(step, str):
            section = _section_in(section.model_fields[step].annotation) or section
    return section


def _section_in(annotation: Any) -> type[Section] | None:
    """The section inside a type such as `Slurm | None` or `list[Host]`."""
    if arguments := typing.get_args(annotation):
        return next(filter(None, map(_section_in, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None
