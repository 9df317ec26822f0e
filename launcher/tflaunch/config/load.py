"""A spec file to a validated `Spec`."""

import json
from pathlib import Path

from pydantic import ValidationError

from tflaunch import text
from tflaunch.config import document
from tflaunch.config.messages import explain
from tflaunch.config.model import Spec
from tflaunch.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_ERRORS_SHOWN = 10


def load_spec(path: Path) -> Spec:
    """Raises UsageError with one line for each fault, in the order of the file."""
    try:
        data, line_of = document.parse(_decode(_read(path), path))
    except document.DocumentError as error:
        raise UsageError(f"{path}:{error.line}: {error}") from None
    try:
        return Spec.model_validate(data, context={"folder": path.absolute().parent})
    except ValidationError as error:
        findings = error.errors()
    explained = map(explain, sorted(findings, key=lambda f: line_of(f["loc"]))[:MAX_ERRORS_SHOWN])
    lines = [f"{path}:{line_of(location)}: {message}" for location, message in explained]
    if len(findings) > len(lines):
        lines.append(f"{path}: and {text.plural(len(findings) - len(lines), 'more error')}.")
    raise UsageError("\n".join(lines))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"{path}: no such file. Check the path, or write a spec with `tflaunch init`.") from None
    except IsADirectoryError:
        raise UsageError(f"{path}: this is a folder. Name the spec file, such as {path / 'cluster.yaml'}.") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: a spec may be at most {text.size(MAX_BYTES)}. Check that this is the right file.")
    return data


def _decode(data: bytes, path: Path) -> str:
    # JSON tells UTF-8, -16 and -32 apart by YAML's rule: the BOM, or else the zeros around the first character.
    # A stray byte is replaced here and refused only in a value, so that a Latin-1 comment does no harm.
    content = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in content:
        raise UsageError(f"{path}: this is a binary file, not YAML. Check the path, or save it as plain text.")
    return content.replace("\r\n", "\n").replace("\r", "\n")
