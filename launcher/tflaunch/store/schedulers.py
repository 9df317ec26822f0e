"""What a scheduler does for a run that was handed to it. Each is found by name, since all of them build on `store`."""

from __future__ import annotations

import importlib
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, cast

from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Event

if TYPE_CHECKING:
    from tflaunch.config.config import RunConfig


class Backend(Protocol):
    def describe(self, config: RunConfig, env: dict[str, str]) -> str:
        """The very request that would be submitted."""

    def check(self, config: RunConfig, env: dict[str, str]) -> str:
        """Ask whether that request would be accepted. A refusal is a UsageError."""

    def submit(self, paths: RunPaths, config: RunConfig, env: dict[str, str], lock: int, *, fresh: bool) -> None:
        """Called with the run's lock held. A refusal is a UsageError."""

    def look(self, paths: RunPaths) -> Event | None:
        """The run's state, for when nobody holds its lock and its journal has no end."""

    def stop(self, paths: RunPaths, *, force: bool) -> None:
        """Whatever a stop needs beside the request that has been left in the run's folder."""


def named(scheduler: str) -> Backend:
    return cast(Backend, importlib.import_module(f"tflaunch.backends.{scheduler}.backend"))


def of(paths: RunPaths) -> Backend | None:
    """A job must be found, and stopped, even when the run's settings are damaged."""
    given = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        given = json.loads(paths.config.read_bytes())["scheduler"]
    records = {"slurm": paths.slurm_job, "kubernetes": paths.kubernetes_launch}
    return next((named(name) for name, record in records.items() if given == name or record.exists()), None)
