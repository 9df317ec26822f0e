"""Errors that reach the user as a message, without a traceback."""


class UsageError(Exception):
    """Bad usage or a bad spec. The message says what happened, where, and what to do. Exit code 2."""


class Damaged(UsageError):
    """One of a run's own files is missing or cannot be understood."""


class RunDeleted(OSError):
    """The folder of a run went away while a command followed it. Exit code 1."""
