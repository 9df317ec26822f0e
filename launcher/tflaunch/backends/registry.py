"""The list of the back ends that a run can be submitted to, and what each must provide.

To add one, write a module that fits `Backend`, list it here, and give it a section of the same name in `config.model`.
`external` is not listed, as nothing is submitted to it: another system starts each `tflaunch worker`.
"""

import json
from contextlib import suppress
from typing import Protocol

from tflaunch.backends.kubernetes import backend as kubernetes
from tflaunch.backends.slurm import backend as slurm
from tflaunch.config.run import RunConfig
from tflaunch.store.paths import RunPaths
from tflaunch.wire.events import State


class Backend(Protocol):
    SHARES_FILES: bool  # whether the workers see this machine's paths, so that `checkpoint.dir` is one of them
    IN_ALLOCATION: bool  # whether the supervisor runs in the job, with the job's nodes for hosts
    FIXED_SIZE: str  # why a live run cannot be scaled, or empty where it can

    def describe(self, config: RunConfig, env: dict[str, str]) -> str:
        """The very request that would be submitted."""

    def check(self, config: RunConfig, env: dict[str, str]) -> str:
        """Ask whether that request would be accepted. A refusal is a UsageError."""

    def submit(self, paths: RunPaths, config: RunConfig, env: dict[str, str], lock: int, *, fresh: bool) -> None:
        """Start the job. Called with the run's lock held. A refusal is a UsageError."""

    def has_job(self, paths: RunPaths) -> bool:
        """Whether `submit` has left its record in the run's folder."""

    def look(self, paths: RunPaths) -> State | None:
        """The run's state, for when nobody holds its lock and its journal has no end."""

    def stop(self, paths: RunPaths, *, force: bool) -> None:
        """Whatever a stop needs beside the request that has been left in the run's folder."""


BACKENDS: dict[str, Backend] = {"slurm": slurm, "kubernetes": kubernetes}


def named(scheduler: str | None) -> Backend | None:
    """None for a run whose supervisor is started here."""
    return BACKENDS[scheduler] if scheduler else None


def of(paths: RunPaths) -> Backend | None:
    """A stored run's back end. Its job must be found, and stopped, even when its settings are damaged."""
    given = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        given = json.loads(paths.config.read_bytes())["scheduler"]
    return next((backend for name, backend in BACKENDS.items() if given == name or backend.has_job(paths)), None)
