"""This worker's facts, and the owners of its state.

`run` is the one global. It cannot be assigned to, and `begin` replaces it whole, with all that `per_run` has made.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from tflaunch.store.paths import RunPaths
from tflaunch.wire.settings import WorkerSettings
from tflaunch.worker.core.progress import Progress
from tflaunch.worker.core.reporter import Reporter

T = TypeVar("T")

LOADED_AT = time.monotonic()  # before the script's first line


@dataclass(frozen=True)
class Run:
    rank: int
    world: int
    attempt: int
    settings: WorkerSettings
    project: Path
    launch_env: dict[str, str]  # the environment before the script changed it
    progress: Progress
    reporter: Reporter
    began: float = field(default_factory=time.time)

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def is_first_in_folder(self) -> bool:
        """Whether this is the lowest of the ranks that share its run folder."""
        return self.rank == min(self.settings.sharers, default=self.rank)

    @property
    def is_searcher(self) -> bool:
        return bool(self.settings.search and self.settings.search.searcher)

    @property
    def is_verifying(self) -> bool:
        """Whether this is one of the trials of `tflaunch verify`."""
        return bool(self.settings.training.probe)

    @property
    def paths(self) -> RunPaths:
        return RunPaths(Path(self.settings.run_dir))

    @property
    def scratch(self) -> Path:
        return self.paths.scratch(self.attempt)

    @property
    def _roots(self) -> dict[str, str]:
        return {"run": os.path.realpath(self.paths.root), "project": os.path.realpath(self.project)}

    def portable(self, path: str) -> str:
        """A name for a path that means the same on every host. Each keeps the run and the project elsewhere."""
        for prefix, root in sorted(self._roots.items(), key=lambda item: -len(item[1])):  # either may hold the other
            if Path(path).is_relative_to(root):
                return f"{prefix}:{Path(path).relative_to(root)}"
        return f"/:{path}"

    def located(self, name: str) -> str:
        prefix, _, rest = name.partition(":")
        return os.path.join(self._roots.get(prefix, "/"), rest)

    def notice(self, message: str, level: str = "warning") -> None:
        self.reporter.notice(message, level)

    def refuse(self, message: str) -> NoReturn:
        """Stop the run for good: it could not give the right answer."""
        self.reporter.fail("exception", message)

    def diverge(self, rank: int, message: str) -> NoReturn:
        self.reporter.fail("diverged", message, blame=rank)


run = object.__new__(Run)
_made: dict[object, Any] = {}


def begin(new: Run) -> None:
    """Become this worker. A test may call it again, to be another rank or a later attempt."""
    vars(run).update(vars(new))
    _made.clear()


def has_begun() -> bool:
    return bool(vars(run))


def per_run(make: Callable[[], T]) -> Callable[[], T]:
    """A function that gives the run's one `make()`, which is made when it is first wanted."""

    def get() -> T:
        return _made[get] if get in _made else _made.setdefault(get, make())

    return get
