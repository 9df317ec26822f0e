"""Reading and setting the state of random generators."""

import pickle
import random
import sys
from typing import Any

import numpy as np
from tensorflow.python.eager import context


def is_generator(value: Any) -> bool:
    return type(value) is random.Random or isinstance(value, np.random.Generator | np.random.RandomState)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.array(words, np.uint32), gauss
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def generators() -> dict[str, Any]:
    """The global ones, TensorFlow's source of op seeds, and those at the top level of the script."""
    op_seeds = getattr(context.context(), "_rng", None)
    found = {"random": random._inst, "numpy": np.random.mtrand._rand, "tensorflow": op_seeds}
    found.update({f"script.{name}": value for name, value in list(vars(sys.modules["__main__"]).items())})
    return {name: value for name, value in found.items() if is_generator(value)}


def random_state() -> dict[str, Any]:
    return {name: generator_state(generator) for name, generator in generators().items()}


class PythonDraws:
    """Tells which generators are drawn from after it is made. TensorFlow's source of op seeds does not count."""

    def __init__(self) -> None:
        self._before = self._states()

    def since(self) -> set[str]:
        return {name for name, state in self._states().items() if state != self._before.get(name, state)}

    @staticmethod
    def _states() -> dict[str, bytes]:
        return {name: pickle.dumps(state) for name, state in random_state().items() if name != "tensorflow"}


def set_random_state(states: dict[str, Any]) -> None:
    for name, generator in generators().items():
        if name in states:
            set_generator_state(generator, states[name])
