"""The patches of the standard library and of NumPy."""

import random
from functools import partial
from types import MethodType

from tflaunch.worker.core import seeding, sources
from tflaunch.worker.patches import debugging, ending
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
_of_pdb = partial(Patch, when=debugging.is_pdb_a_debugger)
_PDB = [
    _of_pdb("pdb:Pdb.reset", debugging.begin, why="without a terminal it quits, and each retry would do the same"),
    _of_pdb("pdb:Pdb.interaction", debugging.interact, why="a worker's input is empty, and its output is a log"),
    _of_pdb("pdb:Pdb.stop_here", debugging.stops_at, why="it would step into our code"),
    _of_pdb("pdb:Pdb.get_stack", debugging.stack, why="it would list our frames"),
]
TABLES = {"python": _PYTHON, "pdb": {"debugger": _PDB}, "numpy.random": {"numpy_seeds": _NUMPY_RANDOM}}
