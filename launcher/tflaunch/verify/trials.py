"""Running the script for a few steps, in a scratch folder, and reading what it recorded."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tflaunch.config.run import RunConfig
from tflaunch.runs import following, leftovers, starting
from tflaunch.store.summary import Summary

Arrays = list[tuple[str, Any]]


@dataclass
class Trial:
    summary: Summary
    steps: list[Arrays]  # the weights after each
    rows: list[int]  # 0 in a loop of the script's own
    gradients: Arrays  # of the first step
    has_scope: bool = False  # whether the script made a model in a strategy's scope
    batches: list[int] = field(default_factory=list)  # their checksums
    on_gpu: bool = False


def _facts(paths: list[Path], name: str) -> list[int]:
    return [int(np.load(path)[name]) for path in paths]


def _read(path: Path) -> Arrays:
    with np.load(path) as file:
        return [(str(name), file[f"arr_{index}"]) for index, name in enumerate(file["names"])]


def run_trial(config: RunConfig, env: dict[str, str], folder: Path, workers: int, steps: int, nudge: int = 0) -> Trial:
    training = replace(config.training, probe=(steps, nudge), checkpoint_every=("steps", 2**62))
    config = replace(config, name=None, workers=workers, max_restarts=0, checkpoint_dir=None, training=training)
    config.raw, config.cores = False, None  # the spec may give them, and a raw worker records nothing
    leftovers.heed_hangup()
    paths = starting.start(config, env, folder)
    with leftovers.cleared_after(paths):
        summary = following.wait_or_stop(paths)
    recorded = [path for number in range(1, steps + 1) if (path := paths.root / f"step-{number}.npz").exists()]
    gradients = paths.root / "gradients.npz"
    rows, batches, on_gpu = (_facts(recorded, name) for name in ("rows", "batch", "on_gpu"))
    first = _read(gradients) if gradients.exists() else []
    return Trial(
        summary, list(map(_read, recorded)), rows, first, (paths.root / "scoped").exists(), batches, any(on_gpu)
    )
