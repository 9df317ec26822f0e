"""The few ways in which the worker changes other packages."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

Replacement = Callable[..., Any]

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def wrap(owner: Any, name: str, replacement: Replacement) -> None:
    """Route `owner.name(...)` through `replacement(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # AutoGraph would rewrite the wrapper and all that it calls. The user's own methods must stay convertible.
    if not is_user_file(getattr(getattr(original, "__code__", None), "co_filename", "<builtin>")):
        wrapper.autograph_info__ = None  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)
    if owner is os and original in os.supports_dir_fd:  # callers look a function up there
        os.supports_dir_fd.add(wrapper)


def wrap_tensorflow(namespace: str, name: str, replacement: Replacement) -> None:
    """`import tensorflow.summary` would make a second copy of `tf.summary`, without the change."""
    module = getattr(sys.modules["tensorflow"], namespace)
    for copy in {module, sys.modules.setdefault(f"tensorflow.{namespace}", module)}:
        if hasattr(copy, name):
            wrap(copy, name, replacement)


def wrap_overrides(base: type, replacements: dict[str, Replacement]) -> None:
    """Like `wrap`, for each subclass's own version of some methods, when its first instance is made."""
    seen: set[type] = set()

    def init(original: Replacement, self: Any, *args: Any, **kwargs: Any) -> None:
        for cls in type(self).__mro__:
            if cls not in seen and issubclass(cls, base):
                seen.add(cls)
                for name in replacements.keys() & vars(cls).keys():
                    if callable(vars(cls)[name]):
                        _wrap_method(cls, name, replacements[name])
        original(self, *args, **kwargs)

    wrap(base, "__init__", init)


def _wrap_method(cls: type, name: str, replacement: Replacement) -> None:
    method = vars(cls)[name]
    if hasattr(method, "python_function"):  # a tf.function keeps one trace per instance, through __get__
        wrap(
            cls,
            name,
            lambda _, self, *a, **k: replacement(lambda s, *a, **k: method.__get__(s, cls)(*a, **k), self, *a, **k),
        )
    else:
        wrap(cls, name, replacement)


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Replacement, module: ModuleType) -> None:
        original(module)
        sys.meta_path.remove(self)
        self._callback()


@functools.cache
def is_user_file(path: str) -> bool:
    installed = f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    return not (installed or path.startswith(("<", PACKAGE, _STANDARD_LIBRARY)))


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
