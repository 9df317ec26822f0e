"""Choosing the local workers' Python, and checking the script before any of them starts."""

import os
import shutil
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

from tflaunch.errors import UsageError, cannot

_HAS_TENSORFLOW = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('tensorflow'))"
_COMPILES = "import sys; compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')"
_IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 10))"


def _succeeds(python: str, code: str, *args: str) -> bool:
    try:
        command = [python, "-c", code, *args]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def choose(given: str | None) -> str:
    """Links are not resolved: a virtualenv is recognised by where its `python` lies."""
    if given is not None:
        if not (found := shutil.which(os.path.expanduser(given))):
            advice = "Give the path of an interpreter, such as .venv/bin/python."
            raise UsageError(f"--python: there is no program {given}. {advice}")
        if not _succeeds(found, _IS_RECENT):
            raise UsageError(f"--python: {given} is not Python 3.10 or later.")
        return os.path.abspath(found)
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            python = os.path.join(prefix, "bin", "python")
            if os.path.realpath(prefix) == os.path.realpath(sys.prefix):
                break
            if _succeeds(python, _HAS_TENSORFLOW):
                return python
    return sys.executable


def check_script(script: str, python: str) -> None:
    with cannot(f"read the script {script}"):
        source = Path(script).read_bytes()
    if script.endswith(".ipynb"):
        raise UsageError(f"{script} is a notebook. Make a script of it with `jupyter nbconvert --to script`.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, script, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        # The workers' Python may know newer syntax than ours.
        if python == sys.executable or not _succeeds(python, _COMPILES, script):
            line = f":{error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
            details = "".join(traceback.format_exception_only(error)).rstrip()
            raise UsageError(f"{script}{line}: the script has a syntax error.\n{details}") from None
