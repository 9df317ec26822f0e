"""The corrections that make Keras 3 give the single-process answer on N workers, one file each.

Keras is kept from seeing the strategy, so that all it does outside a step is what one process does. Inside a step,
each worker computes on its own rows of the batch as if they were the whole (see `cut`), and the corrections join the
results through the strategy's collectives.
"""

from __future__ import annotations

import functools
import importlib
import os
import re

from tflaunch.worker.core.runtime import run

OLDEST, NEWEST = (3, 12), (3, 16)

CORRECTIONS = (
    "plain_variables",
    "lookups",  # before the gradients are joined
    "gradients",
    "losses",
    "metrics",
    "batch_norm",
    "activity",
    "random_draws",
    "fresh_draws",
    "element_order",
    "writers",
)
# For tests, which show that each correction is needed and that the checks notice when one is missing.
SWITCH = "TFLAUNCH_DISABLE_CORRECTIONS"


def install() -> None:
    import keras

    from tflaunch.worker.patches import calls

    if keras.backend.backend() != "tensorflow":
        run.refuse(
            f"Keras is set to the {keras.backend.backend()} backend, and tflaunch needs KERAS_BACKEND=tensorflow"
        )
    calls.install()
    disabled = os.environ.get(SWITCH, "").split(",")
    for name in CORRECTIONS:
        if name in disabled:
            run.notice(f"the correction {name} is switched off by {SWITCH}, so the result may be wrong")
        else:
            package = "tflaunch.worker.patches" if name == "writers" else __name__
            importlib.import_module(f"{package}.{name}").install()
    if run.settings.training.probe:
        importlib.import_module("tflaunch.worker.patches.probe").install()


@functools.cache
def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def require_tested(version: str) -> None:
    """The corrections reach into Keras, so another version could make them silently wrong."""
    if OLDEST <= release(version) <= NEWEST:
        return
    tested = "tflaunch is tested with Keras {}.{} to {}.{}, and this is {}".format(*OLDEST, *NEWEST, version)
    if not run.settings.training.allow_untested_keras:
        run.refuse(f"{tested}. Install one of those, or accept the risk with --allow-untested-keras")
    run.notice(f"{tested}. `tflaunch verify` shows whether the result is still exact")
