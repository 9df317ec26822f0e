"""One change to another package, and how it is made."""

import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any, Literal

from tflaunch.worker.core.frames import is_user_file


class Missing(Exception):
    """A patch's target is not there."""


@dataclass(frozen=True)
class Patch:
    """A target, what replaces it, and why.

        Patch("keras:losses.Loss.__call__", losses.call, why="some losses reduce the batch themselves")

    The target is `module:path.name`, and may end in several names with commas between them. `how` is one of:

    - "wrap": each call goes to `replacement(original, ...)`.
    - "overrides": the same for each subclass's own version of the method, from its first instance on.
    - "set": the replacement takes the target's place as it is.
    """

    target: str
    replacement: Any
    _: KW_ONLY
    why: str
    how: Literal["wrap", "overrides", "set"] = "wrap"
    when: Callable[[], bool] = lambda: True

    def resolve(self) -> tuple[Any, list[str]]:
        """The module or class to change, and the names in it."""
        module, _, rest = self.target.partition(":")
        path, _, names = rest.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{path}" if path else module)
            for name in names.split(","):
                getattr(owner, name)
        except (ImportError, AttributeError) as error:
            raise Missing(self.target) from error
        if path and isinstance(owner, ModuleType):  # or `import tensorflow.summary` would make a second, unchanged copy
            sys.modules.setdefault(f"{module}.{path}", owner)
        return owner, names.split(",")

    def apply(self, undo: ExitStack) -> None:
        owner, names = self.resolve()
        if self.how == "overrides":
            _wrap(owner, "__init__", _wrapping_overrides(owner, names, self.replacement, undo), undo)
            return
        for name in names:
            (_wrap if self.how == "wrap" else _set)(owner, name, self.replacement, undo)


Table = dict[str, list[Patch]]  # groups of patches, by name, in the order in which they are applied


def _set(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _wrap(owner: Any, name: str, replacement: Callable[..., Any], undo: ExitStack) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # AutoGraph would rewrite the wrapper and all that it calls. The user's own methods must stay convertible.
    if not is_user_file(getattr(getattr(original, "__code__", None), "co_filename", "<builtin>")):
        wrapper.autograph_info__ = None  # type: ignore[attr-defined]
    placed: Any = wrapper
    if isinstance(owner, ModuleType) and inspect.isbuiltin(inspect.unwrap(original)):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        placed = _Builtin(wrapper)
        vars(placed).update(vars(wrapper))
    elif isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod):
        placed = staticmethod(wrapper)
    _set(owner, name, placed, undo)
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks) if owner is os else ():
        functions.update([placed] if original in functions else [])  # callers look a function up there


class _Builtin(staticmethod):
    """Like the builtin that it replaces, it is pickled by its name, and is not bound when a class keeps it."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __reduce__(self) -> str:
        return self.__qualname__


def _wrapping_overrides(base: type, names: list[str], replacement: Any, undo: ExitStack) -> Callable[..., None]:
    seen: set[type] = set()

    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        for cls in type(self).__mro__:
            if cls not in seen and issubclass(cls, base):
                seen.add(cls)
                for name in names:
                    if callable(method := vars(cls).get(name)):
                        _wrap(cls, name, _through_descriptor(method, cls, replacement), undo)
        original(self, *args, **kwargs)

    return init


def _through_descriptor(method: Any, cls: type, replacement: Any) -> Any:
    """A tf.function keeps one trace for each instance, but only when it is reached through `__get__`."""
    if not hasattr(method, "python_function"):
        return replacement

    def bound(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(self, cls)(*args, **kwargs)

    return lambda _, *args, **kwargs: replacement(bound, *args, **kwargs)
