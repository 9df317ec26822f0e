from typing import Any


def named(scheduler: str) -> Any:  # TEMPORARY: use tflaunch.backends.registry
    return __import__("tflaunch.backends.registry", fromlist=["_"]).named(scheduler)
