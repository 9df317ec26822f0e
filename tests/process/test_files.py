"""Workers that share a disk leave the files that plain `python` leaves. These scripts need no TensorFlow."""

import pytest

from file_scripts import assert_as_plain_python
from lab import OLDEST_PYTHON, need


@pytest.mark.parametrize("workers", [2, 3])
def test_random_changes_with_random_delays(light, workers):
    assert_as_plain_python(light, workers, range(10 * workers, 10 * workers + 10), 40)


def test_random_changes_under_the_oldest_python(light):
    need(OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")
    assert_as_plain_python(light, 2, range(5), 40, "--python", OLDEST_PYTHON)
