"""Pickling a function's call for the workers, and its return value for the caller."""

import io
import linecache
import marshal
import pkgutil
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle

from tflaunch.wire import keras_pickles, keras_saving


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        self._data = io.BytesIO()
        super().__init__(self._data)
        self.keras_objects: list[Any] = []
        self._references: dict[int, keras_pickles.Call] | None = None

    def dumps(self, value: object) -> bytes:
        """A first pass leaves Keras's objects out, and only finds them."""
        self.dump(value)
        if self.keras_objects:
            self._references = keras_pickles.references(self.keras_objects)
            self._data.truncate(self._data.seek(0))
            self.clear_memo()
            self.dump(value)
        return self._data.getvalue()

    def _another(self) -> "_Pickler":
        return type(self)()

    def reducer_override(self, value: Any) -> Any:
        if keras_pickles.is_traced(value):
            return keras_pickles.reduce_traced(value)
        if keras_pickles.has_state(value):
            if self._references is None:
                self.keras_objects.append(value)
                return object, ()
            if id(value) in self._references:
                return self._references[id(value)]
            if keras_pickles.is_saveable(value):
                return keras_saving.reduce(value, lambda part: self._another().dumps(part))
        return super().reducer_override(value)


class CallPickler(_Pickler):
    """Also gathers the `sources` of the code that it pickles, which AutoGraph, tracebacks and checkpoints need."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, str] = {}
        self.classes: dict[str, type] = {}  # those that the caller's own `__main__` defines

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            self.classes[value.__qualname__] = value
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        return marshal.loads, (marshal.dumps(self._named(value)),)  # cloudpickle's own would drop the file's name

    def _named(self, code: types.CodeType) -> types.CodeType:
        name = code.co_filename.strip("<>")  # the worker would take <ipython-input-3> for a library's
        if name not in self.sources:
            self.sources[name] = "".join(linecache.getlines(code.co_filename))
        inner = (self._named(one) if isinstance(one, types.CodeType) else one for one in code.co_consts)
        return code.replace(co_filename=name, co_consts=tuple(inner))


class ResultPickler(_Pickler):
    """Names the caller's own classes and functions. By value, cloudpickle would replace their methods with copies."""

    def __init__(self, received: Mapping[str, object]) -> None:
        super().__init__()
        self._received, self._names = received, {id(value): name for name, value in received.items()}

    def _another(self) -> _Pickler:
        return ResultPickler(self._received)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__" and id(value) in self._names:
            return pkgutil.resolve_name, (f"__main__:{self._names[id(value)]}",)
        return super().reducer_override(value)
