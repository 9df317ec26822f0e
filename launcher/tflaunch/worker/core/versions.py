"""The versions of Keras that tflaunch is tested with."""

from __future__ import annotations

import functools
import re

import keras

from tflaunch.worker.core.runtime import run

OLDEST, NEWEST = (3, 12), (3, 16)


@functools.cache
def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def require_tested() -> None:
    """Refuse any other. The corrections reach into Keras, which could make them silently wrong."""
    version = keras.__version__
    if OLDEST <= release(version) <= NEWEST:
        return
    tested = "tflaunch is tested with Keras {}.{} to {}.{}, and this is {}".format(*OLDEST, *NEWEST, version)
    if not run.settings.training.allow_untested_keras:
        run.refuse(f"{tested}. Install one of those, or accept the risk with --allow-untested-keras")
    run.notice(f"{tested}. `tflaunch verify` shows whether the result is still exact")
