"""The main job."""

import re

import pytest

from lab import ROOT, largest_gap, thorough, warnings_in, weights

SCRIPT = ROOT / "workloads/ionosphere.py"


@pytest.mark.parametrize("workers", [2, thorough(1)])
def test_workers_reach_the_weights_of_plain_python(lab, workers):
    last_line = lab.python(SCRIPT, "--epochs", 5).splitlines()[-1]
    output = lab.run("up", "--workers", workers, SCRIPT, "--epochs", 5)
    folder = lab.home / "runs/ionosphere-1"
    assert largest_gap(weights(folder / "ionosphere.keras"), weights(lab.project / "output/ionosphere.keras")) < 1e-5
    assert output.count(last_line) == 1 and not warnings_in(output) and "cpu_feature_guard" not in output
    assert len(list(folder.glob("tensorboard/train/events.*"))) == 1


def test_two_workers_reach_the_papers_accuracy(lab):
    output = lab.run("up", "--workers", 2, SCRIPT, "--split", "paper")
    assert float(re.search(r"test_accuracy=(\S+)", output)[1]) >= 0.96
