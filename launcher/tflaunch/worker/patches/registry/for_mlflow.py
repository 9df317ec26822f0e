"""The patches of MLflow."""

from tflaunch.worker.patches.registry.patch import Table

PATCHES: Table = {}
