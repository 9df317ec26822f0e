"""Parsers for the values that the spec and the flags share. Each raises a ValueError worded for the user."""

import json
import re
from decimal import Decimal

from tflaunch.text import plural
from tflaunch.wire.settings import INPUT_MODES

MAX_WORKERS = 1024
MAX_GPU_INDEX = 1023
MAX_NAME_LENGTH = 63
MAX_SEED = 2**32 - 1

_WHOLE = "[0-9]{1,15}"
_NUMBER = rf"(?:{_WHOLE}(?:\.{_WHOLE})?|\.{_WHOLE})"
_SECONDS_IN = {
    word: seconds
    for seconds, words in [
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    ]
    for word in words.split()
}
_BYTES_IN = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}


def quoted(text: str) -> str:
    """Quote the user's text for a one-line message, with invisible characters spelled out."""
    shown = text if len(text) <= 70 else text[:67] + "..."
    return json.dumps(shown, ensure_ascii=not shown.isprintable())


def parse_count(text: str, lowest: int, highest: int | None = None) -> int:
    """A whole number in base ten, whatever zeros lead it."""
    bounds = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
    if not re.fullmatch(f"[+-]?{_WHOLE}", text.strip()):
        raise ValueError(f"{quoted(text)} is not a whole number. Write a number {bounds}.")
    count = int(text)
    if count < lowest or (highest is not None and count > highest):
        raise ValueError(f"{count} is out of range. Write a number {bounds}.")
    return count


def parse_duration(text: str) -> float:
    """Seconds, from forms such as 90, 30s, 1.5s, 5m and 1h30m."""
    seconds = _seconds(text.strip().lower())
    if seconds is None:
        raise ValueError(f"{quoted(text)} is not a duration. Write it like 30s, 5m or 1h30m.")
    if seconds == 0:
        raise ValueError(f"{quoted(text)} is no time at all. Write a duration above zero, such as 30s.")
    return seconds


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = f"({_NUMBER}) ?([a-z]+) ?"
    if not re.fullmatch(f"(?:{part}){{1,5}}", text):
        return None
    parts = re.findall(part, text)
    if any(unit not in _SECONDS_IN for _, unit in parts):
        return None
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def parse_interval(text: str) -> tuple[str, float]:
    """("seconds", 30.0), ("steps", 100) or ("epoch", 1)."""
    clean = text.strip().lower()
    if re.fullmatch("(1 ?)?epochs?", clean):
        return "epoch", 1
    if re.fullmatch(_NUMBER, clean):
        raise ValueError(f"{quoted(text)} has no unit. Write {clean}s for seconds or {clean}steps for steps.")
    if (steps := re.fullmatch(f"({_WHOLE}) ?steps?", clean)) and int(steps[1]) > 0:
        return "steps", int(steps[1])
    if seconds := _seconds(clean):
        return "seconds", seconds
    raise ValueError(f"{quoted(text)} is not an interval. Write it like 30s, 100steps or epoch, above zero.")


def parse_size(text: str) -> int:
    """Bytes. MB counts in thousands and MiB in 1024s."""
    match = re.fullmatch(f"({_NUMBER}) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in _BYTES_IN:
        raise ValueError(f"{quoted(text)} is not a size. Write it like 500MB or 2GiB.")
    size = int(Decimal(match[1]) * _BYTES_IN[match[2]])
    if size == 0:
        raise ValueError(f"{quoted(text)} is less than one byte. Write a size such as 500MB.")
    return size


def _one_of(text: str, *words: str) -> str:
    if (word := text.strip().lower()) not in words:
        raise ValueError(f"{quoted(text)} is not one of {', '.join(words)}.")
    return word


def parse_collectives(text: str) -> str:
    return _one_of(text, "auto", "nccl", "ring")


def parse_compress(text: str) -> str:
    return _one_of(text, "none", "bf16")


def parse_input(text: str) -> str:
    return _one_of(text, *INPUT_MODES)


def parse_shares(text: str) -> str:
    """`even`, `auto`, or a number for each worker, with commas between."""
    if (word := text.strip().lower()) in ("even", "auto"):
        return word
    parts = [part.strip() for part in word.split(",")]
    if len(parts) > MAX_WORKERS or not all(re.fullmatch(_NUMBER, part) and float(part) for part in parts):
        raise ValueError(f"{quoted(text)} is not even, auto, or a number above 0 for each worker, as in 3,1.")
    return ",".join(parts)


def count_shares(shares: str, workers: int | None) -> int | None:
    """The worker count, which a list of shares must fit, and gives if nothing else does."""
    if shares in ("even", "auto"):
        return workers
    if workers not in (None, count := shares.count(",") + 1):
        raise ValueError(
            f"{quoted(shares)} has {plural(count, 'share')} for {plural(workers or 0, 'worker')}. Give one for each."
        )
    return count


def parse_gpus(text: str) -> list[int]:
    """GPU indexes in the order given, from forms such as 0,1 and 0-3. "none" gives no GPU."""
    if text.strip().lower() == "none":
        return []
    gpus: dict[int, None] = {}
    for part in text.split(","):
        span = _span(part)
        if span is None or span[1] > MAX_GPU_INDEX:
            raise ValueError(f"{quoted(text)} is not a list of GPU indexes. Write it like 0,1 or 0-3, or none.")
        for gpu in range(span[0], span[1] + 1):
            if gpu in gpus:
                raise ValueError(f"GPU {gpu} is listed twice. List each GPU once.")
            gpus[gpu] = None
    return list(gpus)


def parse_port_range(text: str) -> tuple[int, int]:
    """The first and the last port, both included. One port is a range of one."""
    span = _span(text)
    if span is None or span[0] < 1 or span[1] > 65535:
        advice = "Write it like 20000-20100, lowest first, within 1-65535."
        raise ValueError(f"{quoted(text)} is not a range of ports. {advice}")
    return span


def _span(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(f"({_WHOLE})(?: ?- ?({_WHOLE}))?", text.strip())
    if not match:
        return None
    first, last = int(match[1]), int(match[2] or match[1])
    return (first, last) if first <= last else None


def check_name(text: str) -> str:
    """A run's name, which becomes a folder's name."""
    if len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"the name has {len(text)} characters. Shorten it to {MAX_NAME_LENGTH} or fewer.")
    if not re.fullmatch("[A-Za-z0-9_][A-Za-z0-9._-]*", text):
        advice = 'Use letters a-z, digits, ".", "_" and "-", and do not start with "." or "-".'
        raise ValueError(f"{quoted(text)} cannot name a run. {advice}")
    return text


def check_path(text: str) -> str:
    """A URL would become a local folder named after its scheme. One slash is enough, as paths collapse the second."""
    if found := re.match(r"\s*(?:\w+::)*([A-Za-z][A-Za-z0-9+.-]+):/", text):
        # The rest of a URL may hold a password.
        advice = "Mount the storage, and give the path to it."
        raise ValueError(f"{found[1]}://... is a URL, and only a path will do here. {advice}")
    return text


def check_env_key(text: str) -> str:
    """An environment variable's name. The message leaves out the text, which may hold a mistyped secret."""
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError('a variable\'s name takes only letters, digits and "_", and does not start with a digit.')
    return text
