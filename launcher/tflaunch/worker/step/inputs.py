"""Whether the data given to Keras is the same on all workers, to be cut, or each worker's own."""

from __future__ import annotations

from typing import Any

from tflaunch.worker.core.runtime import run
from tflaunch.worker.step import sharding


def resolve(data: Any, *, may_shard: bool) -> tuple[Any, bool]:
    """The plain data, and whether it is this worker's own."""
    mode = run.settings.training.input
    data, own = getattr(data, "_tflaunch_origin", (data, False))
    if own or mode == "own":
        return data, True
    if mode != "shard" or not may_shard or run.world == 1 or data is None:
        return data, False
    if (part := sharding.shard(data)) is None:
        run.notice(
            "--input shard needs a tf.data pipeline with one batch step, after which come only map, filter, shuffle, "
            "repeat, cache and prefetch. Other input is sliced"
        )
        return data, False
    run.notice("--input shard: batches hold other rows than in one process, so the result is only statistically equal")
    return part, True
