"""A run's script and its arguments, in a form that may be shown."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflaunch import text
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.wire import targets


def shown(paths: RunPaths) -> list[str] | None:
    """The current arguments, with the values of the run's variables masked.

    None if either is not known, as for `tflaunch worker`, which keeps no values.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        secrets = json.loads(paths.env.read_bytes()).values()
        return [text.mask(argument, secrets) for argument in json.loads(paths.config.read_bytes())["args"]]
    return None


def public(summary: Summary) -> dict[str, Any]:
    """What `status --json` and `ls --json` print of a run."""
    return {**summary.public(), "args": shown(RunPaths(Path(summary.dir)))}


def command_line(script: str, arguments: list[str] | None) -> str:
    if targets.kind(script) == "function":
        return script
    words = targets.words(script)
    # Quotes around a mask would only be noise.
    return " ".join(word if word and _is_plain(word) else shlex.quote(word) for word in [*words, *(arguments or [])])


def _is_plain(word: str) -> bool:
    unmasked = word.replace("***", "x")
    return shlex.quote(unmasked) == unmasked
