"""Before Python 3.11, pathlib reaches the functions of `os` in another way."""

from lab import ROOT, need
from removals import assert_that_verify_removes_nothing

OLDEST_PYTHON = ROOT / ".venv/oldest-python/bin/python"


def test_no_way_of_removing_a_file_gets_through_verify(light):
    need(OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")
    assert_that_verify_removes_nothing(light, OLDEST_PYTHON)
