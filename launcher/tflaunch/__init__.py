"""Run an unchanged Keras script on many workers.

A script never has to import this package. A custom training loop can, for checkpoints and progress. Both functions do
nothing outside tflaunch.
"""

__version__ = "0.1.0"
__all__ = ["progress", "track"]


def track(**objects: object) -> int:
    """Checkpoint these objects, restore them if a checkpoint exists, and return the number of steps already done.

    Takes layers, models, optimizers, metrics, variables, random generators, and lists or dicts of plain values.
    """
    if not _in_worker():
        return 0
    from tflaunch.worker.loops import tracking

    return tracking.track(objects)


def progress(**metrics: object) -> None:
    """Report that one step is done. Every worker must call it. A checkpoint or a stop may happen here."""
    if _in_worker():
        from tflaunch.worker.loops import tracking

        tracking.progress(metrics)


def _in_worker() -> bool:
    from tflaunch.worker.core.runtime import has_begun

    return has_begun()
