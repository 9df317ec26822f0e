"""Errors that reach the user as a message, without a traceback."""


class UsageError(Exception):
    """Bad usage or a bad spec. The message says what happened, where, and what to do. Exit code 2."""
