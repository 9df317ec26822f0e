"""Wording shared by messages and views."""

import re
from collections.abc import Iterable

MIN_SECRET_LENGTH = 8  # shorter values, such as "1" or "true", would mask half of every message

_ESCAPES = re.compile(r"\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b\[[0-?]*[ -/]*[@-~]|\x1b[ -/]*[0-~]?")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop terminal escapes and control characters, so that text from a script cannot drive the terminal."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def say(message: str) -> None:
    print(printable(f"tflaunch: {message}"), flush=True)


def mask(text: str, secrets: Iterable[str]) -> str:
    """An exception can quote a value of --env, and a summary keeps only that exception's first line."""
    pieces = {piece for secret in secrets for piece in (secret, *map(str.strip, secret.splitlines()))}
    for secret in sorted(pieces, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return text


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
