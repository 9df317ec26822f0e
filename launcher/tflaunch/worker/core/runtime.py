"""Who this worker is. `bootstrap` fills it in before the script starts."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tflaunch.store.paths import RunPaths
from tflaunch.wire.protocol import WorkerSettings
from tflaunch.worker.core.reporter import Reporter


class Runtime:
    active = False
    rank: int
    world: int
    attempt: int
    settings: WorkerSettings
    reporter: Reporter
    project: Path
    argv: list[str]
    launch_env: dict[str, str]

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.flushers: list[Callable[[], None]] = []  # called before each checkpoint, for logs that buffer
        self.senders: list[Callable[[], None]] = []  # the same for slow ones, called in the background

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def paths(self) -> RunPaths:
        return RunPaths(Path(self.settings.run_dir))

    @property
    def scratch(self) -> Path:
        return self.paths.scratch(self.attempt)

    def notice(self, message: str, level: str = "warning") -> None:
        self.reporter.notice(message, level)

    def refuse(self, message: str) -> NoReturn:
        """Stop the run for good: it could not give the right answer."""
        self.reporter.fail("exception", message)

    def diverge(self, rank: int, message: str) -> NoReturn:
        self.reporter.fail("diverged", message, blame=rank)


run = Runtime()
