"""Writing the private attributes of TensorFlow's and Keras's objects. Their classes and modules are the registry's."""

from __future__ import annotations

from typing import Any, NoReturn

from tflaunch.worker.core.runtime import run


def overwrite(owner: object, **values: Any) -> None:
    """Set attributes that must exist. A plain assignment to a name that has changed upstream would do nothing."""
    for name, value in values.items():
        if not hasattr(owner, name):
            refuse_missing(f"{type(owner).__module__}:{type(owner).__name__}.{name}")
        setattr(owner, name, value)


def refuse_missing(target: str) -> NoReturn:
    run.refuse(
        f"tflaunch has to change {target}, which the installed version of that package does not have. "
        "Install a version that tflaunch supports, or a newer tflaunch"
    )
