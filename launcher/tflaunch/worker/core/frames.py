"""Telling the user's code from that of libraries, and finding who calls."""

import functools
import inspect
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

FRAMEWORKS = ("tensorflow", "keras", "tf_keras")
TUNERS = ("keras_tuner", "optuna")
PACKAGE = f"{Path(os.path.abspath(__file__)).parents[2]}{os.sep}"
CELLS = "<cells>"  # the code that runs a notebook, with a line for each cell
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_user_file(path: str) -> bool:
    installed = f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    return not (installed or path.startswith(("<", PACKAGE, STANDARD_LIBRARY)))


def is_from_keras(value: object) -> bool:
    """Whether Keras 3 itself defines a function, a class, or an object's class."""
    return str(getattr(value, "__module__", "")).startswith("keras.")


def arguments_of(method: Any, self: Any, args: Any, kwargs: Any, *, defaults: bool = False) -> dict[str, Any]:
    """The arguments of a call of a method by their names, without `self`."""
    bound = inspect.signature(method).bind(self, *args, **kwargs)
    if defaults:
        bound.apply_defaults()
    arguments = dict(list(bound.arguments.items())[1:])
    return {**arguments.pop("kwargs", {}), **arguments}


def caller(*transparent: str) -> FrameType:
    """The nearest frame outside tflaunch and the modules named."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("tflaunch", *transparent):
        frame = frame.f_back
    return frame


def call_site() -> str:
    """The lines of the user's code that lead here."""
    frame: FrameType | None = sys._getframe(1)
    lines = []
    while frame:
        if is_user_file(frame.f_code.co_filename):
            lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines)


def error_and_line(error: BaseException) -> str:
    """An error's class, with the last line of the user's code on its way."""
    lines = [
        f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_file(frame.f_code.co_filename)
    ]
    return type(error).__name__ + "".join(lines[-1:])


def defined_at(function: Any) -> str | None:
    """The line at which the user's code defines a function or a method."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (
        f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        if code and is_user_file(code.co_filename)
        else None
    )
