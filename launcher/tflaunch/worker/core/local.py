"""A value that holds in one thread, for the length of a `with`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Local(threading.local, Generic[T]):
    def __init__(self, default: T) -> None:
        self._value = default

    def get(self) -> T:
        return self._value

    @contextmanager
    def set(self, value: T) -> Iterator[None]:
        outer, self._value = self._value, value
        try:
            yield
        finally:
            self._value = outer
