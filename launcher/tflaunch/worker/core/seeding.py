"""One seed for the run, so that every worker and every attempt shuffles and splits alike. A script's own seed wins."""

import hashlib
import random
import sys
from collections import Counter
from typing import Any

from tflaunch.worker.core.frames import caller
from tflaunch.worker.core.runtime import per_run, run

_draws = per_run(Counter[tuple[str, str]])
_given = per_run(dict[str, str])


def given() -> list[Any]:
    """The seeds that the script last gave to the global generators of Python, NumPy and TensorFlow."""
    of_tensorflow = sys.modules["tensorflow.python.eager.context"].global_seed()
    return [_given().get("random"), _given().get("numpy"), repr(of_tensorflow)]


def _entropy(bits: int = 128) -> int:
    """Bits from the run's seed, counted by calling function so that what one rank alone does shifts no other."""
    frame = caller("random", "numpy")
    site = (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
    _draws()[site] += 1
    key = repr((_given().get("trial", run.settings.training.seed), site, _draws()[site])).encode()
    return int.from_bytes(hashlib.shake_128(key).digest((bits + 7) // 8), "big") >> (-bits % 8)


def reseed(trial: str) -> None:
    """Begin the global generators, and those without a seed, anew from a trial's name."""
    _given()["trial"] = trial
    _draws().clear()
    number = int.from_bytes(hashlib.shake_128(trial.encode()).digest(4), "big") >> 1
    random.seed(number)
    if module := sys.modules.get("numpy.random"):
        module.seed(number)
    if module := sys.modules.get("tensorflow"):
        module.random.set_seed(number)


def seed_python(original: Any, self: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
    # Temporary names must differ between workers, and so must the generators of processes that the script forks.
    if a is None and run.reporter.is_worker and caller("random").f_globals.get("__name__") != "tempfile":
        a = _entropy()
    if self is random._inst:
        _given()["random"] = repr(a)
    original(self, a, *args, **kwargs)


def seed(self: random.Random, *args: Any, **kwargs: Any) -> None:
    self.seed(*args, **kwargs)


def seed_numpy(original: Any, *args: Any, **kwargs: Any) -> None:
    _given()["numpy"] = repr([*args, *kwargs.values()])
    original(*args, **kwargs)


def numpy_entropy(original: Any, bits: int) -> int:
    return _entropy(bits) if run.reporter.is_worker else int(original(bits))
