"""A worker's start: connect to the agent, arrange for the corrections, and run the script."""

from __future__ import annotations

import faulthandler
import importlib
import os
import signal
import sys
from pathlib import Path

from tflaunch.wire.protocol import SETTINGS_VARIABLE, WorkerSettings
from tflaunch.worker.core import seeding, side_effects, sources
from tflaunch.worker.core.patching import after_import
from tflaunch.worker.core.reporter import Reporter
from tflaunch.worker.core.runtime import run as runtime
from tflaunch.worker.patches import clearml_task, ending
from tflaunch.worker.startup import script, warm

# Scripts set variables and devices on their first lines, so nothing here may import TensorFlow before they do.
HOOKS = {"tensorflow": "core.strategy", "keras": "patches.exact", "tf_keras": "loops.legacy"}


def main() -> None:
    """A cold start."""
    run(int(sys.argv[1]), sys.argv[2:], None)


def run(agent_fd: int, argv: list[str], preload: warm.Preload | None) -> None:
    runtime.launch_env = dict(os.environ)
    runtime.settings = WorkerSettings.from_json(os.environ.pop(SETTINGS_VARIABLE))
    runtime.rank, runtime.world = int(os.environ["TFLAUNCH_RANK"]), int(os.environ["TFLAUNCH_WORLD_SIZE"])
    runtime.attempt, runtime.project, runtime.argv = int(os.environ["TFLAUNCH_ATTEMPT"]), Path.cwd(), argv
    runtime.reporter, runtime.active = Reporter(agent_fd, runtime.rank), True
    runtime.reporter.secrets = [os.environ.get(key, "") for key in runtime.settings.secret_keys]
    _dump_stacks_on_request()
    runtime.reporter.start()
    for module in (sources, seeding, side_effects, clearml_task, script, ending):
        module.install()
    for package in HOOKS:
        after_import(package, _install_corrections)
    if preload:

        def restart_cold(wanted: dict[str, str]) -> None:
            runtime.reporter.send("import_env", env=wanted)  # so that the next attempt is warm again
            warm.start_cold(agent_fd, argv, runtime.launch_env, str(runtime.project))

        preload.watch_first_import(restart_cold)
    script.execute(argv)
    ending.finish()


_installed: set[str] = set()


def _install_corrections() -> None:
    """TensorFlow and Keras import each other, so wait until neither is half loaded."""
    loaded = [package for package in HOOKS if package in sys.modules]
    finishing = [package for package in loaded if getattr(sys.modules[package].__spec__, "_initializing", False)]
    if len(finishing) > 1:
        return
    for package in loaded:
        if package not in _installed:
            _installed.add(package)
            importlib.import_module(f"tflaunch.worker.{HOOKS[package]}").install()


def _dump_stacks_on_request() -> None:
    """faulthandler needs no GIL, so it works whatever the worker is stuck in."""
    faulthandler.enable()
    stack = runtime.paths.worker_stack(runtime.attempt, runtime.rank)
    pending = stack.with_suffix(".new")
    faulthandler.register(signal.SIGUSR2, os.open(pending, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    pending.rename(stack)
