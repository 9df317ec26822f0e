"""`setup: auto` with the real venv and pip, on tiny wheels. Nothing is downloaded."""

import hashlib
import json
import os
import sys
from pathlib import Path

import psutil
import pytest

import wheels
from lab import thorough, until
from plain_ssh import one_remote_host

SHOWS = """
    import os, shutil, sys, time, keras, tensorflow, helper
    assert shutil.which("python") == sys.executable
    open(sys.argv[1] + ".began", "w").close()
    while len(sys.argv) > 2 and not os.path.exists(sys.argv[2]):
        time.sleep(0.02)
    assert os.path.exists(helper.__file__)
    print("has", tensorflow.VERSION, keras.VERSION, helper.VERSION)
"""
# A build backend that needs nothing. It makes an editable wheel, after waiting for as long as a file is there.
BACKEND = """
    import os, sys, time, zipfile
    def build_editable(folder, *_, **__):
        while os.path.exists(os.environ["HOLD"]):
            open(os.environ["HOLD"], "w").write(str(os.getpid()))
            time.sleep(0.05)
        with zipfile.ZipFile(folder + "/mine-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("mine.pth", os.path.abspath("src"))
            wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n")
            wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
            wheel.writestr("mine-1.dist-info/RECORD", "")
        return "mine-1-py3-none-any.whl"
"""
PYPROJECT = """
    [project]
    name = "mine"
    dependencies = ["helper==1"]
    [build-system]
    requires = []
    build-backend = "backend"
    backend-path = ["."]
"""


class Site:
    """A project, a local interpreter, and one host whose pip sees only a folder of wheels."""

    def __init__(self, lab):
        self.lab, self.folder = lab, lab.home.parent
        self.workdir, self.index = one_remote_host(lab, "unused"), self.folder / "index"
        wheels.wheel(
            self.index, "tensorflow", "2.22.1", "Provides-Extra: and-cuda", 'Requires-Dist: cuda; extra == "and-cuda"'
        )
        for name, version in [
            ("keras", "3.15.0"),
            ("keras", "3.16.0"),
            ("helper", "1"),
            ("helper", "2"),
            ("cuda", "1"),
        ]:
            wheels.wheel(self.index, name, version)
        self.install(tensorflow_cpu="2.22.1", keras="3.15.0")
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.index), "PIP_CONFIG_FILE": os.devnull}
        spec = {"hosts": [{"host": "node1", "address": "127.0.0.1"}], "workdir": str(self.workdir), "raw": True}
        self.spec = {
            **spec,
            "setup": "auto",
            "local_python": self.python,
            "env": env | {"HOLD": str(self.folder / "hold")},
        }
        self.use()
        lab.write("shows.py", SHOWS)

    def install(self, **versions):
        self.python = wheels.interpreter(self.folder / "local", **versions)

    def use(self, **more):
        self.lab.write("cluster.yaml", json.dumps(self.spec | more))

    def up(self, name, *args, code=0):
        return self.lab.run("up", "--name", name, "shows.py", self.folder / name, *args, code=code)

    def environments(self):
        return {path.parent for path in self.workdir.glob("projects/*/environments/*/*/pyvenv.cfg")}


@pytest.fixture
def site(light):
    return Site(light)


def test_an_environment_is_built_once_and_a_restart_keeps_its_versions(site):
    lab = site.lab
    lab.write("requirements.txt", "helper==1\ntensorflow-cpu\ntflaunch")
    lab.write("shows.py", "import mended\n" + (lab.project / "shows.py").read_text())
    output = site.up("first", code=1)
    assert "node1: building an environment with Python 3" in output and "No module named 'mended'" in output
    site.install(tensorflow="2.22.1", keras="3.16.0")
    lab.write("mended.py", "")
    output = lab.run("restart", "first")
    assert "has 2.22.1 3.15.0 1" in output and "building" not in output and len(site.environments()) == 1
    assert [path.name for path in (lab.home / "runs/first").glob("outputs/**/*")] == []
    lab.run("clean", "--all")
    assert not site.environments()


@pytest.mark.thorough
def test_changes_build_anew_and_a_live_run_keeps_what_it_has(site):
    lab = site.lab
    lab.write("requirements.txt", "helper==1")
    live = lab.start("up", "--name", "live", "shows.py", site.folder / "live", site.folder / "go")
    until(lambda: (site.folder / "live.began").exists() or live.poll() is not None)
    (oldest,) = site.environments()
    digest = hashlib.sha256(next(site.index.glob("helper-2*")).read_bytes()).hexdigest()
    lab.write("requirements.txt", f"helper==2 --hash=sha256:{digest}")
    assert "has 2.22.1 3.15.0 2" in site.up("hashed")
    site.install(tensorflow="2.22.1", keras="3.16.0")
    assert "has 2.22.1 3.16.0 2" in site.up("newer") and len(site.environments()) == 3
    (site.folder / "go").touch()
    assert "has 2.22.1 3.15.0 1" in lab.finish(live)
    lab.assert_no_processes()
    lab.write("requirements.txt", "helper==1")
    assert "has 2.22.1 3.16.0 1" in site.up("last")
    assert len(site.environments()) == 2 and oldest not in site.environments()


@pytest.mark.thorough
def test_a_build_that_is_cut_off_is_never_used_and_the_project_stays_editable(site):
    lab, hold = site.lab, site.folder / "hold"
    for name, source in {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "src/mine.py": "print('one')"}.items():
        lab.write(name, source)
    hold.touch()
    watcher = lab.start("up", lab.write("uses.py", "import helper, mine"))
    backend = psutil.Process(int(until(hold.read_text)))
    (torn,) = site.environments()
    lab.run("down", "--now")
    lab.finish(watcher, 130)
    until(lambda: not backend.is_running() or backend.status() == psutil.STATUS_ZOMBIE)
    hold.unlink()
    assert "one" in lab.run("restart").split() and not torn.exists()
    lab.write("src/mine.py", "print('other')")
    output = lab.run("up", "uses.py")
    assert "other" in output.split() and "building" not in output


@pytest.mark.thorough
def test_a_project_that_cannot_be_installed_has_its_dependencies(site):
    site.lab.write("pyproject.toml", PYPROJECT)
    output = site.up("run")
    assert "has 2.22.1 3.15.0 1" in output and "warning: node1: pip cannot install the project itself" in output


@pytest.mark.thorough
def test_a_host_with_a_gpu_gets_the_cuda_libraries_and_a_sweep_builds_once(site):
    (smi := site.folder / "bin/nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Stand-in (UUID: GPU-1234)'")
    smi.chmod(0o755)
    site.use(python=sys.executable)
    output = site.lab.run("sweep", "--parallel", 2, "--arg-grid", "x=1,2", site.lab.write("a.py", "import cuda"))
    assert output.count("building an environment") == 1 and "the CUDA libraries" in output
    (built,) = site.environments()
    assert (built / "bin/python").resolve() == Path(sys.executable).resolve()


@pytest.mark.parametrize(
    ("listed", "keras", "said"),
    [
        ("", "3.99.0", "pip finds no keras==3.99.0 for Python 3"),
        thorough("nowhere>1", "3.15.0", "pip finds no nowhere>1 for Python 3"),
        thorough("old", "3.15.0", "old 1 depends on keras<3). Loosen them in requirements.txt"),
        thorough("six = 1", "3.15.0", "pip failed: Invalid requirement: 'six = 1'"),
    ],
)
def test_a_failed_build_names_its_cause_and_leaves_nothing(site, listed, keras, said):
    wheels.wheel(site.index, "old", "1", "Requires-Dist: keras<3")
    site.install(tensorflow="2.22.1", keras=keras)
    site.lab.write("requirements.txt", listed)
    (failed,) = [one for one in json.loads(site.lab.run("doctor", "--json", code=1))["checks"] if one["fix"]]
    assert failed["check"] == "setup" and said in "{detail}. {fix}".format(**failed) and not site.environments()


def test_a_host_without_tensorflow_is_told_of_it(site):
    site.use(setup="true", raw=False, python=wheels.interpreter(site.folder / "bare"))
    assert "has no TensorFlow there. Write `setup: auto`" in site.up("run", code=1)
