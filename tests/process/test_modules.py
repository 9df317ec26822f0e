"""`-m`, and other arguments at a restart."""

import json
import re

import pytest

from command_line import call

SHOW = """
import json, os, sys
from . import helper
facts = [__name__, __package__, __spec__.name, __file__, sys.argv, sys.path[0], helper.VALUE, sys.modules["pkg"].ARGV]
print("facts", json.dumps(facts))
"""


@pytest.fixture
def package(light):
    light.write("pkg/__init__.py", "import sys; ARGV = sys.argv[:]")
    light.write("pkg/helper.py", "VALUE = 7")
    light.write("pkg/train.py", SHOW)
    return light


def facts(output):
    return [json.loads(line[6:]) for line in output.splitlines() if line.startswith("facts ")]


@pytest.mark.parametrize(("module", "options"), [("pkg.train", []), ("pkg", []), ("pkg.train", ["--raw"])])
def test_a_module_sees_what_it_does_under_python(package, module, options):
    package.write("pkg/__main__.py", SHOW)
    args = ["--workers", "5", "-m", "x y"]
    (expected,) = facts(package.python("-m", module, *args))
    assert facts(package.run("up", "-n", 2, *options, "-m", module, *args)) == [expected]
    assert package.status()["name"] == f"{module}-1"


def test_an_installed_module_runs(light):
    assert '"a": 1' in light.run("up", "-m", "json.tool", light.write("in.json", '{"a":1}'))
    assert "No module named json.nothing" in light.run("up", "-m", "json.nothing", code=1)
    assert light.status()["restarts"] == 0


@pytest.mark.parametrize("source", [SHOW, "from pkg import helper"])
def test_a_packages_file_is_told_to_use_m(package, source):
    output = package.run("up", package.write("pkg/train.py", source), code=1)
    assert "`tflaunch up -m pkg.train`" in output and "Install" not in output


@pytest.mark.parametrize(
    ("module", "said"),
    [
        ("pkg/train.py", "as in `-m pkg.train`"),
        (".train", "as in `-m train`"),
        ("pkg.trian", "there is no pkg/trian.py"),
        ("pkg", "without a __main__.py"),
        ("nowhere.train", "nowhere is neither in"),
        ("pkg.broken", "pkg/broken.py:1: the script has a syntax error"),
    ],
)
def test_a_module_that_cannot_run_starts_nothing(package, module, said):
    package.write("pkg/broken.py", "def")
    assert said in call(package, "up", "-m", module, code=2)
    assert not list(package.home.glob("runs/*"))


def test_a_sweep_runs_a_module_and_notices_an_edit(package):
    command = ("sweep", "--name", "s", "--arg-grid", "lr=1,2", "-m", "pkg.train")
    package.run(*command)
    assert facts(package.run("logs", "s.2"))[0][4][1:] == ["--lr", "2"]
    package.write("pkg/helper.py", "VALUE = 8")
    assert "pkg/helper.py" in package.run(*command, code=2)


def test_worker_runs_a_module(package):
    config = json.dumps({"cluster": {"worker": ["127.0.0.1:23999"]}, "task": {"type": "worker", "index": 0}})
    assert facts(package.run("worker", "-m", "pkg.train", "--x", env={"TF_CONFIG": config}))[0][4][1:] == ["--x"]


@pytest.mark.thorough
def test_a_worker_takes_up_the_checkpoints_of_other_arguments_only_when_told(lab):
    source = "import sys, tflaunch\nprint('from', done := tflaunch.track(seen=[]))\n"
    source += "for step in range(done, int(sys.argv[1])):\n    tflaunch.progress()"
    command = ("--checkpoint-every", "1steps", lab.write("count.py", source))
    lab.run("worker", *command, 3)
    assert "other arguments" in lab.run("worker", *command, 5, code=2)
    assert re.search("from [1-3]", lab.run("worker", "--new-args", *command, 5))


def test_a_pod_is_given_the_module(package):
    package.write("cluster.yaml", "kubernetes: {image: trainer, volume_claim: data, namespace: a, context: b}")
    words = [line.strip("- '\"") for line in call(package, "up", "--dry-run", "-m", "pkg.train").splitlines()]
    assert words[words.index("pkg.train") - 1] == "m"


def test_restart_replaces_the_arguments_and_keeps_them(light):
    script = light.write("job.py", "import json, sys; print('facts', json.dumps(sys.argv[1:]))")
    light.run("up", script, "--epochs", 2)
    assert "-- --epochs" in call(light, "restart", code=2)
    assert facts(light.run("restart", "--", "--fresh", "-n", "a b", "--")) == [["--fresh", "-n", "a b", "--"]]
    assert facts(light.run("restart", "--fresh", "--", "job-1")) == [["--fresh", "-n", "a b", "--"]]
    assert facts(light.run("restart", "job-1", "-n", 2, "--")) == [[]]
