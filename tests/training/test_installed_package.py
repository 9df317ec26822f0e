"""The package, as pip installs it."""

import site
import subprocess
import sys
import venv

import pytest

from lab import ROOT, thorough


@pytest.mark.parametrize("source", ["wheel", thorough("git")])
def test_an_installed_package_runs_its_example(lab, tmp_path, source):
    lab.env.pop("PYTHONPATH", None)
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
