"""Checks of the `kubernetes` section's values. The API server would find most faults too, but without the line."""

import re
from decimal import Decimal

from tflaunch.config.fields import LocatedError
from tflaunch.config.values import parse_size, quoted

MIN_MEMORY = 2**20

_WORD = "[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_DOMAIN = rf"(?=[^/]{{1,253}}(?:/|$)){_WORD}(?:\.{_WORD})*"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{1,3})?|\.[0-9]{1,3})"


def check_image(text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", text, re.ASCII) or "://" in text:
        raise ValueError(f"{quoted(text)} is not an image. Write it like registry.example/train:1.")
    return text


def check_namespace(text: str) -> str:
    if len(text) > 63 or not re.fullmatch(_WORD, text):
        raise ValueError(f'{quoted(text)} cannot be a namespace. It takes up to 63 of a-z, 0-9 and an inner "-".')
    return text


def check_object_name(text: str) -> str:
    if not re.fullmatch(_DOMAIN, text):
        raise ValueError(f'{quoted(text)} cannot name an object. It takes a-z, 0-9 and an inner "-" or ".".')
    return text


def check_cpu(text: str) -> str:
    if not re.fullmatch(f"{_NUMBER}|[0-9]{{1,15}}m", text) or not Decimal(text.removesuffix("m")):
        raise ValueError(f"{quoted(text)} is not a number of cores above zero. Write it like 4, 0.5 or 500m.")
    return text


def check_memory(text: str) -> str:
    """Kubernetes takes 512m for half a byte, and its pod then fails without saying why."""
    if not re.fullmatch(f"{_NUMBER}(?:[kMGT]|[KMGT]i)?", text) or parse_size(text) < MIN_MEMORY:
        raise ValueError(f"{quoted(text)} is not an amount of memory for a pod. Write it like 512Mi or 8Gi.")
    return text


def check_labels(labels: dict[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        if not re.fullmatch(f"(?:{_DOMAIN}/)?{_LABEL}", key) or not re.fullmatch(f"(?:{_LABEL})?", value):
            raise LocatedError("this is not a node's label. Copy one from `kubectl get nodes --show-labels`.", key)
    return labels
