"""These tests load TensorFlow and the worker's parts into the test's own process. They start no other."""

from contextlib import ExitStack
from functools import partial

import pytest

from in_process import become
from tflaunch.worker.core import runtime
from tflaunch.worker.patches import registry


@pytest.fixture(autouse=True)
def worker(tmp_path):
    """The test is the only worker of a run. Calling this makes it another rank, or a later attempt."""
    become(tmp_path)
    yield partial(become, tmp_path)
    vars(runtime.run).clear()


@pytest.fixture
def patched(worker):
    """A context in which Keras has the patches for the worker that the test is."""

    def apply():
        undo = ExitStack()
        registry.apply("keras", undo)
        return undo

    return apply
