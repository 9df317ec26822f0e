"""Choosing the local workers' Python."""

import os
import shutil
import subprocess
import sys

from tflaunch.errors import UsageError

_HAS_TENSORFLOW = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('tensorflow'))"
_IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 10))"


def succeeds(python: str, code: str, *args: str) -> bool:
    try:
        command = [python, "-c", code, *args]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def choose(given: str | None, source: str = "--python") -> str:
    """Links are not resolved: a virtualenv is recognised by where its `python` lies."""
    if given is not None:
        if not (found := shutil.which(os.path.expanduser(given))):
            advice = "Give the path of an interpreter, such as .venv/bin/python."
            raise UsageError(f"{source}: there is no program {given}. {advice}")
        if not succeeds(found, _IS_RECENT):
            raise UsageError(f"{source}: {given} is not Python 3.10 or later.")
        return os.path.abspath(found)
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            python = os.path.join(prefix, "bin", "python")
            if os.path.realpath(prefix) == os.path.realpath(sys.prefix):
                break
            if succeeds(python, _HAS_TENSORFLOW):
                return python
    return sys.executable
