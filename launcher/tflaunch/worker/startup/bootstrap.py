"""A worker's start: connect to the agent, install the patches, and run the script.

Scripts set variables and devices on their first lines, so nothing here may import TensorFlow before they do.
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

from tflaunch.wire.reports import ImportEnv
from tflaunch.wire.settings import SETTINGS_VARIABLE, WorkerSettings
from tflaunch.worker.checkpoint import void_files
from tflaunch.worker.core import stacks
from tflaunch.worker.core.environment import GRAPH_CACHE_VARIABLE
from tflaunch.worker.core.frames import PACKAGE
from tflaunch.worker.core.progress import Progress
from tflaunch.worker.core.reporter import Reporter
from tflaunch.worker.core.runtime import Run, begin, run
from tflaunch.worker.files import looks
from tflaunch.worker.files.board import board
from tflaunch.worker.files.history import history
from tflaunch.worker.patches import registry
from tflaunch.worker.search import role
from tflaunch.worker.startup import script, warm


def start_cold(agent_fd: int, argv: list[str], env: dict[str, str], folder: str) -> NoReturn:
    """Replace this process with a new interpreter, which calls `main`."""
    os.chdir(folder)
    os.set_inheritable(agent_fd, True)
    os.execve(sys.executable, [sys.executable, PACKAGE + "boot.py", __name__, str(agent_fd), *argv], env)


def main() -> None:
    start(int(sys.argv[1]), sys.argv[2:], None)


def start(agent_fd: int, argv: list[str], preload: warm.Preload | None) -> None:
    env = dict(os.environ)
    settings = WorkerSettings.from_json(os.environ.pop(SETTINGS_VARIABLE))
    rank, world, attempt = (int(env[f"TFLAUNCH_{name}"]) for name in ("RANK", "WORLD_SIZE", "ATTEMPT"))
    # Changing a variable is safe while TensorFlow's threads read others, and adding one is not. The script sees neither.
    os.putenv(GRAPH_CACHE_VARIABLE, env.get(GRAPH_CACHE_VARIABLE, ""))
    progress = Progress()
    reporter = Reporter(agent_fd, rank, progress, [env.get(key, "") for key in settings.secret_keys])
    begin(Run(rank, world, attempt, settings, Path.cwd(), env, progress, reporter))
    stacks.serve()
    reporter.start()
    void_files.take_back()
    history().begin()
    looks.begin()
    board().watch()
    if role.is_given():
        role.prepare()
    registry.install()
    if preload:
        board().is_needed = True
        registry.before_first_import(lambda: _check_preload(preload, agent_fd, argv))
    script.execute(argv)


def _check_preload(preload: warm.Preload, agent_fd: int, argv: list[str]) -> None:
    """Start again cold if the script imports TensorFlow under other variables than the fork server did."""
    if (wanted := warm.import_env(os.environ)) != preload.env:
        run.reporter.send(ImportEnv(type="import_env", env=wanted))  # so that the next attempt is warm again
        start_cold(agent_fd, argv, run.launch_env, str(run.project))
    board().is_needed = bool(board().peers)
    os.environ.update({**preload.added, **os.environ})
