"""Scripts that train leave the files that plain `python` leaves, whichever library writes them."""

import pytest

from file_scripts import assert_as_plain_python
from lab import thorough


@pytest.mark.parametrize(("workers", "seeds"), [(2, range(3)), thorough(3, range(3, 9))])
def test_random_changes_around_a_fit(lab, workers, seeds):
    assert_as_plain_python(lab, workers, seeds, 45, trains=True)
