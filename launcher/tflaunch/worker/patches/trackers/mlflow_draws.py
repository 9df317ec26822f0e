"""MLflow names an unnamed run or model with draws from Python's generator, from which Keras takes its seeds too.

A worker that makes no such run in the real store must draw the same, or it would go on with other random numbers.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.utils.name_utils import _generate_random_name
from mlflow.utils.uri import get_uri_scheme

IN_PROCESS = ("", "file", *DATABASE_ENGINES)  # a server draws by itself


@contextmanager
def as_if_made(uri: str, name: object) -> Iterator[None]:
    state = random.getstate()
    yield
    random.setstate(state)
    if not name and get_uri_scheme(str(uri)) in IN_PROCESS:
        _generate_random_name()
