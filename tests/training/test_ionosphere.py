"""The main job, from a checkout and from an installed package."""

import re
import site
import subprocess
import sys
import venv

import pytest

from lab import ROOT, largest_gap, weights

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "workloads/ionosphere.py"


def test_two_workers_and_one_reach_the_weights_of_plain_python(lab):
    last_line = lab.python(SCRIPT, "--epochs", 5).splitlines()[-1]
    for workers in (2, 1):
        output = lab.run("up", "--workers", workers, SCRIPT, "--epochs", 5)
        folder = lab.home / f"runs/ionosphere-{3 - workers}"
        assert (
            largest_gap(weights(folder / "ionosphere.keras"), weights(lab.project / "output/ionosphere.keras")) < 1e-5
        )
        assert output.count(last_line) == 1 and "warning" not in output and "cpu_feature_guard" not in output
        assert len(list(folder.glob("tensorboard/train/events.*"))) == 1


def test_two_workers_reach_the_papers_accuracy(lab):
    output = lab.run("up", "--workers", 2, SCRIPT, "--split", "paper")
    assert float(re.search(r"test_accuracy=(\S+)", output)[1]) >= 0.96


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_its_example(lab, tmp_path, source):
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True, capture_output=True
        )
    wanted = next(tmp_path.glob("dist/*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    lab.python("-m", "pip", "--python", python, "install", "--no-deps", wanted)
    # The dependencies are borrowed, which spares a second TensorFlow. The checkout itself stays out of reach.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert str(ROOT / "launcher") not in lab.run("-c", "import sys; print(sys.path)", program=python)
    tflaunch = tmp_path / "env/bin/tflaunch"
    lab.run("init", "demo", program=tflaunch)
    (lab.project / "demo/cluster.yaml").write_text("# mine")
    lab.run("init", "demo", program=tflaunch)
    assert (lab.project / "demo/cluster.yaml").read_text() == "# mine"
    output = lab.run(
        "up", "--workers", 2, "workloads/ionosphere.py", "--epochs", 1, program=tflaunch, cwd=lab.project / "demo"
    )
    assert "test_accuracy=" in output
