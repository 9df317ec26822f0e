"""The functions that change files, by package."""

from tflaunch.worker.patches.registry.patch import Patch

PATCHES: dict[str, list[Patch]] = {}
