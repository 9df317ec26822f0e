"""A call of a function whose arguments may be given by position or by name."""

import io
import os
from typing import Any

from tflaunch.worker.files.names import local_path


class Call:
    def __init__(self, signature: str, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """`signature` names the function's first parameters, with spaces between them."""
        self._names, self._function = signature.split(), function
        self.args, self.kwargs, self.last = list(args), kwargs, self._names[-1]

    def _position(self, name: str) -> int | None:
        return self._names.index(name) if name in self._names[: len(self.args)] else None

    def get(self, name: str, default: Any = None) -> Any:
        return self.kwargs.get(name, default) if (at := self._position(name)) is None else self.args[at]

    def set(self, name: str, value: Any) -> None:
        if (at := self._position(name)) is None:
            self.kwargs[name] = value
        else:
            self.args[at] = value

    def redirect(self, name: str, path: str) -> None:
        """Give another path in the same type, unless it is the one that the call has."""
        if local_path(given := self.get(name)) != path:
            self.set(name, os.fsencode(path) if isinstance(given, bytes) else type(given)(path))

    def __call__(self, **changed: Any) -> Any:
        other = Call(" ".join(self._names), self._function, self.args, dict(self.kwargs))
        for name, value in changed.items():
            other.set(name, value)
        return self._function(*other.args, **other.kwargs)


def by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call `io.open` or a function of `os` as it now is."""
    return getattr(io if name == "open" else os, name)(*args, **kwargs)
