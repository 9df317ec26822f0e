"""Host names: ranges such as gpu[02-04], and ssh targets such as alice@gpu1.lab:2222."""

import ipaddress
import itertools
import math
import re

from tflaunch.config.values import MAX_WORKERS, quoted

MAX_HOSTS = MAX_WORKERS
MAX_TARGET_LENGTH = 1024

# Brackets that hold a colon are an IPv6 literal.
_RANGE = re.compile(r"\[([^\[\]:]*)\]")
_HOSTNAME = re.compile("[A-Za-z0-9_][A-Za-z0-9._+-]*")
# Directory logins hold an @ of their own, and ssh splits at the last one.
_USER = re.compile("[A-Za-z0-9_][A-Za-z0-9._@+-]*")


def expand(pattern: str) -> list[str]:
    """Every target that a pattern names, in order. Each is one that `split_target` accepts."""
    if len(pattern) > MAX_TARGET_LENGTH:
        raise ValueError(f"{quoted(pattern)} is over {MAX_TARGET_LENGTH} characters long. List one host per entry.")
    pieces = [_numbers(piece, pattern) if i % 2 else [piece] for i, piece in enumerate(_RANGE.split(pattern))]
    _check_count(math.prod(map(len, pieces)), pattern)
    targets = ["".join(choice) for choice in itertools.product(*pieces)]
    for target in targets:
        split_target(target)
    return targets


def _numbers(ranges: str, pattern: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not match:
            raise ValueError(f"{quoted(pattern)} has a bad range. Write it like gpu[02-04] or n[1-3,7].")
        first, last = match[1], match[2] or match[1]
        if int(first) > int(last):
            raise ValueError(f"the range in {quoted(pattern)} runs backwards. Write {last}-{first}.")
        _check_count(len(numbers) + int(last) - int(first) + 1, pattern)
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    return numbers


def _check_count(count: int, pattern: str) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"{quoted(pattern)} names more than {MAX_HOSTS} hosts. Narrow the range.")


def split_target(text: str) -> tuple[str | None, str, int | None]:
    """The user, host name and port of an ssh target. An IPv6 literal comes back without brackets."""
    user, at, place = text.rpartition("@")
    bracketed = re.fullmatch(r"\[(.*)\](?::(.*))?", place)
    if bracketed and _is_ipv6(bracketed[1]):
        hostname, port = bracketed[1], bracketed[2]
    elif place.count(":") == 1:
        hostname, port = place.split(":")
    else:
        hostname, port = place, None
    if (at and not _USER.fullmatch(user)) or not _is_host(hostname):
        advice = 'Write it like gpu1, alice@gpu1.lab:2222 or [::1]:22, with no spaces, shell characters or leading "-".'
        raise ValueError(f"{quoted(text)} is not a host. {advice}")
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 1 <= int(port) <= 65535):
        raise ValueError(f"{quoted(text)} has a bad port. Write a number from 1 to 65535 after the colon.")
    return user or None, hostname, None if port is None else int(port)


def check_address(text: str) -> str:
    """What peers dial: a host name or an IP address. An IPv6 literal comes back without brackets."""
    address = text[1:-1] if text.startswith("[") and text.endswith("]") and ":" in text else text
    if not _is_host(address):
        raise ValueError(f"{quoted(text)} is not an address. Write a host name or an IP address, with no user or port.")
    return address


def _is_host(text: str) -> bool:
    return bool(_HOSTNAME.fullmatch(text)) or _is_ipv6(text)


def _is_ipv6(text: str) -> bool:
    try:
        zone = ipaddress.IPv6Address(text).scope_id
    except ValueError:
        return False
    # ipaddress takes any text as a zone, shell characters too.
    return zone is None or bool(_HOSTNAME.fullmatch(zone))
