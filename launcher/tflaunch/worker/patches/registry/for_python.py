"""The patches of the standard library and of NumPy."""

import random
from types import MethodType

from tflaunch.worker.core import seeding, sources
from tflaunch.worker.patches import ending
from tflaunch.worker.patches.registry.patch import Patch, Table

_PYTHON: Table = {
    "sources": [
        Patch("importlib.machinery:SourceFileLoader.get_code", sources.get_code, why="edits must wait for `restart`"),
    ],
    "python_seeds": [
        Patch("random:Random.seed", seeding.seed_python, why="without a seed, each worker would draw its own values"),
        Patch("random:seed", MethodType(seeding.seed, random._inst), how="set", why="it is bound to the old method"),
    ],
    "ending": [
        Patch("threading:excepthook", ending.on_thread_error, why="Python goes on when a thread that trains has died"),
        Patch("os:_exit", ending.exit_at_once, why="a run succeeds only on each worker's word"),
        # The other forms of exec call these.
        Patch("os:execv,execve", ending.replace_program, why="the new program cannot give the worker's word"),
    ],
}
_NUMPY_RANDOM = [
    Patch("numpy.random.bit_generator:randbits", seeding.numpy_entropy, why="it seeds generators that have no seed"),
    Patch("numpy.random:seed", seeding.seed_numpy, why="the script's seed is part of a call's identity"),
]
TABLES = {"python": _PYTHON, "numpy.random": {"numpy_seeds": _NUMPY_RANDOM}}
