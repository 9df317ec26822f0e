"""The kinds of value that the model's fields hold, each read from the file's text."""

import os
import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from tflaunch.config import values
from tflaunch.config.document import Blank, Location
from tflaunch.config.recipe import AUTO

# Marks a field where a bare `~` is the home folder rather than YAML's null.
TILDE_IS_HOME = object()


class LocatedError(ValueError):
    """A fault further in than the value being checked, so that the message can have that key's line."""

    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location: Location = location


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not cls._is_unset(key, value)}

    @classmethod
    def _is_unset(cls, key: str, value: Any) -> bool:
        field = cls.model_fields.get(key)
        if field is None or not isinstance(value, Blank):
            return False
        return not (value == "~" and TILDE_IS_HOME in field.metadata)


def parsed(parse: Callable[[str], Any]) -> BeforeValidator:
    """Read a scalar with `parse`. A tuple is a value that was parsed already: a file never gives one."""

    def validate(value: Any) -> Any:
        if isinstance(value, list | dict):
            raise ValueError("expected a single value here. If it is text in brackets, put it in quotes.")
        return value if isinstance(value, tuple) else parse(str(value))

    return BeforeValidator(validate)


def count(lowest: int, highest: int | None = None) -> BeforeValidator:
    return parsed(lambda text: values.parse_count(text, lowest, highest))


def _text(text: str) -> str:
    if not text.strip():
        raise ValueError("the value is empty. Give one, or leave it out.")
    return text


def _local_path(text: str, info: ValidationInfo) -> str:
    path = os.path.expanduser(text)
    if path.startswith("~"):
        raise ValueError(f"{values.quoted(text)} names a home folder that is not here. Write ~/ or the full path.")
    return os.path.abspath(os.path.join((info.context or {}).get("folder", ""), path))


def _local_program(text: str, info: ValidationInfo) -> str:
    """A bare name is looked up in PATH."""
    return _local_path(text, info) if "/" in text else text


def _setup(text: str) -> str:
    if (word := text.strip().lower()) == AUTO:
        return AUTO
    if re.fullmatch("auto(matic)?[.,]?", unicodedata.normalize("NFKC", word)):
        raise ValueError(f'{values.quoted(text)} would be run as a command. Did you mean "{AUTO}"?')
    return text


def _shares(value: Any) -> str:
    return values.parse_shares(",".join(map(str, value)) if isinstance(value, list) else str(value))


def _gpus(value: Any) -> list[int]:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError("expected GPU indexes. Write them like [0, 1] or 0-3, or none.")
    return values.parse_gpus(",".join(map(str, items))) if items else []


def _options(options: Any) -> Any:
    if isinstance(options, dict):
        for key, value in options.items():
            if not key.strip() or key.startswith("-") or "=" in key:
                raise LocatedError('write the option as "name: value", with no leading "-" and no "=".', key)
            if isinstance(value, Blank) and not value:
                raise LocatedError('the option has no value. Give one, or write "" for none.', key)
    return options


def _env(env: Any) -> dict[str, str]:
    if not isinstance(env, dict):
        raise ValueError('write each variable as "NAME: value", on an indented line of its own and with no "-".')
    for key, value in env.items():
        try:
            values.check_env_key(key)
        except ValueError as error:
            raise LocatedError(f'{error} Write "NAME: value".', key) from None
        if isinstance(value, Blank) and not value:
            advice = 'Write "" for an empty one, quote a value that holds "," or "#", or forward yours with --env NAME.'
            raise LocatedError(f"a variable has no value. {advice}", key)
        if not isinstance(value, str):
            raise LocatedError("a variable's value must be text. Put it in quotes.", key)
    return env


ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
NONE_IF_EMPTY = AfterValidator(lambda section: section if section and section != type(section)() else None)

Text = Annotated[str, parsed(_text)]
PathText = Annotated[Text, AfterValidator(values.check_path)]
LocalPath = Annotated[PathText, AfterValidator(_local_path)]
LocalProgram = Annotated[PathText, AfterValidator(_local_program)]
Setup = Annotated[Text, AfterValidator(_setup)]
Name = Annotated[str, parsed(values.check_name)]
WorkerCount = Annotated[int, count(1, values.MAX_WORKERS)]
Duration = Annotated[float, parsed(values.parse_duration)]
Interval = Annotated[tuple[str, int | float], parsed(values.parse_interval)]
Size = Annotated[int, parsed(values.parse_size)]
PortRange = Annotated[tuple[int, int], parsed(values.parse_port_range)]
Collectives = Annotated[str, parsed(values.parse_collectives)]
Compress = Annotated[str, parsed(values.parse_compress)]
Input = Annotated[str, parsed(values.parse_input)]
Shares = Annotated[str, BeforeValidator(_shares)]
Gpus = Annotated[list[int], BeforeValidator(_gpus)]
Options = Annotated[dict[str, Annotated[str, parsed(str)]], BeforeValidator(_options)]
Env = Annotated[dict[str, Annotated[str, parsed(str)]], BeforeValidator(_env)]
