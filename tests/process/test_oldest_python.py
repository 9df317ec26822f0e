"""What runs under the user's own Python must work under the oldest that tflaunch supports."""

import pytest

import samples
from lab import OLDEST_PYTHON, ROOT, need

COMPILE = """
    import pathlib, sys
    assert sys.version_info[:2] == (3, 10)
    for folder in sys.argv[1:]:
        for path in pathlib.Path(folder).rglob("*.py"):
            compile(path.read_bytes(), str(path), "exec")
            print(path.name)
"""
IMPORT_THE_AGENT = """
    import importlib, pkgutil, tflaunch.agent
    for module in pkgutil.walk_packages(tflaunch.agent.__path__, "tflaunch.agent."):
        if not module.name.endswith("__main__"):
            print(importlib.import_module(module.name).__name__)
"""
FAILS_ONCE = """
    import os, sys
    print("under", *sys.version_info[:2])
    if (os.environ["TFLAUNCH_RANK"], os.environ["TFLAUNCH_ATTEMPT"]) == ("1", "0"):
        raise ValueError("only once")
"""


@pytest.fixture(autouse=True)
def installed():
    need(OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")


def test_every_source_file_compiles(lab):
    names = lab.run(lab.write("check.py", COMPILE), ROOT / "launcher", ROOT / "workloads", program=OLDEST_PYTHON)
    assert {"boot.py", "ionosphere.py"} <= set(names.split())


def test_the_agent_imports_with_only_the_standard_library(lab):
    env = {"PYTHONPATH": str(ROOT / "launcher")}
    assert "tflaunch.agent." in lab.run("-S", lab.write("check.py", IMPORT_THE_AGENT), program=OLDEST_PYTHON, env=env)


def test_a_failure_is_named_and_survived(light):
    light.env["PYTHONPATH"] = samples.apart("wrapt")
    light.run("up", "-n", 2, "--python", OLDEST_PYTHON, light.write("job.py", FAILS_ONCE))
    (failure,) = light.status()["failures"]
    assert (failure["rank"], failure["kind"]) == (1, "exception") and "ValueError: only once" in failure["message"]
    assert light.run("logs", "--attempt", 1).count("under 3 10") == 2
