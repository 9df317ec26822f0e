"""A notebook's shell commands. One worker on each host runs a command, and the others wait for it.

A recovery leaves out those that had finished, so that nothing is downloaded, appended or cleared away twice. That is
right only while the files are as the commands left them, so they run again once Python has altered an existing file.
"""

import hashlib
import importlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import IO, Any, TypeVar

from tflaunch.store.files import locked
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import lockstep
from tflaunch.worker.files.board import inside
from tflaunch.worker.files.history import history

T = TypeVar("T")

_counts = per_run(Counter[str])


def system(command: str) -> int:
    return once_per_host(command, lambda: _run(command, None), 0, is_needed_again=leaves_a_process(command))


def output_of(command: str) -> str:
    """It is not kept for a recovery, since it may be a secret."""

    def perform() -> str:
        with tempfile.TemporaryFile() as output:
            _run(command, output)
            output.seek(0)
            return output.read().decode(errors="replace")

    return once_per_host(command, perform, "", is_needed_again=True)


def leaves_a_process(command: str) -> bool:
    """In the background, where it ends with the attempt."""
    return bool(re.search(r"(?<![&>|])&(\s|$)", command))


def once_per_host(command: str, perform: Callable[[], T], usual: T, *, is_needed_again: bool) -> T:
    """What `perform` gives on this host. Unless it `is_needed_again` in each attempt, that must be JSON.

    A searcher leaves out what its chief has run in the same folder, and gets `usual`.
    """
    host, folder = socket.gethostname(), os.getcwd()
    change = lockstep.Change("update" if is_needed_again else "create", [folder], host)
    digest = hashlib.sha256(ascii((host, folder, change.site, command)).encode()).hexdigest()
    _counts()[digest] += 1
    key = f"{digest} {_counts()[digest]}"

    def perform_unless_done() -> Any:
        if not is_needed_again and (outcomes := history().outcomes_of(key)):
            return outcomes[-1]
        outcome = _alone(perform)
        if not is_needed_again:
            history().note_command(key, outcome)
        return outcome

    try:
        return lockstep.once(change, perform_unless_done, usual=usual)
    finally:
        importlib.invalidate_caches()  # it may have installed a package


def _alone(perform: Callable[[], T]) -> T:
    """Hosts with one folder take turns. A command may be silent for long, and that is no hang."""

    def in_turn() -> T:
        with inside.set(True), locked(run.scratch / "command.lock"):
            return perform()

    sys.stdout.flush()
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(in_turn)
        while wait([outcome], timeout=0.5).not_done:
            run.progress.tick()
    return outcome.result()


def _run(command: str, output: IO[bytes] | None) -> int:
    """With the workers' own `pip` and `python` first, and in bash, as in Colab and Kaggle."""
    env = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
    shell = shutil.which("bash")
    return subprocess.run(command, shell=True, executable=shell, env=env, stdout=output, stderr=output).returncode
