"""Run an unchanged Keras script on many workers.

`launch` starts a run from Python, and `Run` is what it returns. A script never has to import this package. A custom
training loop can call `track` and `progress`, for checkpoints and progress. Both do nothing outside tflaunch.
"""

__version__ = "0.1.0"
__all__ = ["Run", "RunFailed", "Status", "UsageError", "launch", "progress", "track"]

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from tflaunch.api.launching import launch
    from tflaunch.api.run import Run, Status
    from tflaunch.errors import RunFailed, UsageError
else:
    _HOMES = {
        "launch": "api.launching",
        "Run": "api.run",
        "Status": "api.run",
        "RunFailed": "errors",
        "UsageError": "errors",
    }

    def __getattr__(name: str) -> object:
        """These are loaded on first use, since a host has neither them nor the packages that they need."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
