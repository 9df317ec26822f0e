"""Errors that reach the user as a message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """Bad usage or a bad spec. The message says what happened, where, and what to do. Exit code 2."""


class DamagedFile(UsageError):
    """One of a run's own files is missing or cannot be understood."""


class RunDeleted(OSError):
    """The folder of a run went away while a command followed it. Exit code 1."""


class RunFailed(Exception):
    """A run has not come to what was asked of it. `exit_code` is that of the command which asks the same."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Unanswered(OSError):
    """A live run cannot do what a command has asked, for now. Exit code 1."""


@contextmanager
def cannot(action: str, remedy: str = "") -> Iterator[None]:
    """Turn an OSError into "cannot ACTION: the system's reason. REMEDY"."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action}: {error.strerror}. {remedy}".rstrip()) from None


@contextmanager
def value_of(source: str) -> Iterator[None]:
    """Turn a parser's ValueError into a message that names the flag or variable that gave the value."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None
