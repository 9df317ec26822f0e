"""Libraries that reach files without Python's help see a trial's changes too, and leave the user's files alone."""

import sys

import pytest

from lab import OLDEST_PYTHON, ROOT, need
from trial_files import assert_that_libraries_see_their_changes


def test_tensorflow_keras_and_other_libraries(lab):
    assert_that_libraries_see_their_changes(lab, sys.executable, "standard", "arrays", "tensorflow")


@pytest.mark.thorough
@pytest.mark.parametrize("is_cold", ["", "1"])
def test_plots_tables_and_exports_too(lab, is_cold):
    groups = "standard", "arrays", "tensorflow", "extras", "exports"
    assert_that_libraries_see_their_changes(lab, sys.executable, *groups, TFLAUNCH_COLD_START=is_cold)


@pytest.mark.thorough
def test_the_oldest_python_tensorflow_and_keras(lab):
    need(OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")
    apart, python = ROOT / ".venv/apart/oldest-tensorflow", lab.project.with_name("python")
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{apart}" exec "{OLDEST_PYTHON}" "$@"\n')
    python.chmod(0o755)
    assert_that_libraries_see_their_changes(lab, str(python), "standard", "arrays", "tensorflow", "exports")
