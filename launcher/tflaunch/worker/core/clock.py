"""A clock for timing steps and input, which stands still at a debugger's prompt."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Clock:
    def __init__(self) -> None:
        self._left_out = 0.0
        self._stopped_at: float | None = None

    def now(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._left_out

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self._stopped_at = began = time.monotonic()
        try:
            yield
        finally:
            self._left_out, self._stopped_at = self._left_out + time.monotonic() - began, None


clock = _Clock()
