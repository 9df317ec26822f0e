"""The chaos soak, which `scripts/soak` runs."""

import sys

import pytest

from lab import ROOT, thorough


@pytest.mark.timeout(5400)
@pytest.mark.parametrize(("faults", "seed"), [(2, 1), thorough(200, 0)])
def test_the_soak_finds_no_problem(lab, faults, seed):
    soak = lab.start(ROOT / "scripts/chaos/soak.py", "--faults", faults, "--seed", seed, program=sys.executable)
    output = soak.communicate()[0]
    print(output)
    assert soak.returncode == 0 and f"{faults} faults, 0 problems" in output
