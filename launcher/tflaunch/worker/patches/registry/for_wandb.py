"""The patches of W&B."""

from tflaunch.worker.patches.registry.patch import Table

PATCHES: Table = {}
