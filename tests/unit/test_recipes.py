"""What `setup: auto` asks of the hosts, and which of a host's interpreters it takes."""

import json
import sys

import pytest

import wheels
from tflaunch.agent import environments
from tflaunch.config.recipe import Recipe
from tflaunch.errors import UsageError
from tflaunch.runs import recipes, requirements
from tflaunch.runs.flags import Flags
from tflaunch.runs.settings import resolve

HERE = f"3.{sys.version_info.minor}"
RECIPE = Recipe("2.22.1", "3.16.0", ["3.12", "3.13", "3.11"])


@pytest.fixture
def read(lab):
    def read(files, installed=()):
        for name, content in files.items():
            (lab.project / lab.write(name, "")).write_bytes(content if isinstance(content, bytes) else content.encode())
        return requirements.read(lab.project, RECIPE, lambda name: name in installed)

    return read


@pytest.fixture
def settings(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    monkeypatch.setattr("shutil.which", lambda name: name)  # ssh need not be there

    def settings(spec, *lines, **versions):
        python = wheels.interpreter(lab.home / "local", *lines, **versions)
        lab.write("cluster.yaml", spec)
        return resolve(Flags(lab.write("train.py", ""), python=python))[0]

    return settings


def test_the_versions_are_those_of_the_local_workers(settings):
    spec = "hosts: [a, {host: b, python: /opt/py}, localhost]\nsetup: ' Auto'"
    config = settings(spec, f"Requires-Python: >={HERE}", tensorflow_cpu="2.20.0+mine", keras="3.13.1")
    recipe = Recipe.decode(config.remote.setup)
    assert (recipe.tensorflow, recipe.keras, recipe.own_python, recipe.extras) == ("2.20.0", "3.13.1", ["b"], [])
    assert recipe.pythons == [f"3.{sys.version_info.minor + more}" for more in range(5)]
    assert "TensorFlow 2.20.0 and Keras 3.13.1" in recipes.describe(config)[0]
    assert config.hosts[2].python.endswith("local/bin/python")


@pytest.mark.parametrize("plots", [{}, {"matplotlib": "3.9"}])
def test_a_notebook_needs_more(lab, settings, plots):
    config = settings("", tensorflow="2.22.1", keras="3.16.0", **plots)
    config.script = "train.ipynb"
    extras = recipes.make(config, config.hosts[0].python, []).extras
    assert [line.partition(">")[0] for line in extras] == ["ipython", "nbformat", *plots]


def test_where_there_is_nothing_to_build_or_to_copy(settings):
    assert settings("setup: auto").remote.setup is None
    assert settings("hosts: a\nsetup: auto --help").remote.setup == "auto --help"
    with pytest.raises(UsageError, match="has no released TensorFlow"):
        settings("hosts: a\nsetup: auto", tf_nightly="2.23.0.dev1", keras="3.16.0")
    for section in ("slurm: {nodes: 2}", "kubernetes: {image: a}"):
        with pytest.raises(UsageError, match=r"cluster\.yaml:2: setup: .* on SSH hosts only"):
            settings(f"{section}\nsetup: auto")


def test_a_restart_keeps_the_versions_and_reads_the_requirements_again(lab, settings):
    config = settings("hosts: a\nsetup: auto", tensorflow="2.20.0", keras="3.13.1")
    wheels.interpreter(lab.home / "local", tensorflow="2.22.1", keras="3.16.0")
    lab.write("requirements.txt", "pandas")
    recipe = Recipe.decode(recipes.renewed(config).remote.setup)
    assert (recipe.tensorflow, recipe.keras, recipe.requirements.packages) == ("2.20.0", "3.13.1", ["pandas"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_is_flattened_as_pip_reads_it(read, encoding):
    listing = """\
        # A comment \\
        -r more/base.txt
        --index-url=https://index.example/simple
        pandas>=2  # for the tables
        tensorflow-cpu>=2.19
        tensorflow-metal
        keras==2.15 ; python_version < "3"
        tflaunch[notebook]
        git+https://git.example/us/tflaunch.git@main
        ./lib
        six==1.17.0 \\
            --hash=sha256:aa \\
            --hash=sha256:bb
    """
    more = {"more/base.txt": "-c pins.txt\n-f wheels\ntqdm", "more/pins.txt": "numpy<3", "more/wheels/a": ""}
    found = read({"requirements.txt": listing.replace("\n", "\r\n").encode(encoding), "lib/setup.py": "", **more})
    assert found.packages == [
        "tqdm",
        "pandas>=2",
        'tensorflow-metal ; sys_platform == "darwin"',
        'keras==2.15 ; python_version < "3"',
        "-e ./lib",
        "six==1.17.0",
    ]
    assert [line.split() for line in found.hashed] == [["six==1.17.0", "--hash=sha256:aa", "--hash=sha256:bb"]]
    assert found.options == ["--find-links more/wheels", "--index-url=https://index.example/simple"]
    assert (found.constraints, list(found.digests)) == (["numpy<3"], ["lib/setup.py"])


PROJECT = '[project]\nname = "My_Net"\ndependencies = ["pandas", "tflaunch"]\n'


@pytest.mark.parametrize(
    ("files", "installed", "packages", "itself"),
    [
        ({"pyproject.toml": "[tool.ruff]\nline-length = 99"}, [], [], False),
        ({"pyproject.toml": "[build-system]\nrequires = []"}, [], [], False),
        ({"pyproject.toml": PROJECT}, [], ["pandas"], False),
        ({"pyproject.toml": PROJECT}, ["my-net"], ["pandas"], True),
        ({"pyproject.toml": PROJECT + "[build-system]", "requirements.txt": "six"}, [], ["six", "pandas"], True),
        ({"pyproject.toml": '[project]\nname = "a"\ndynamic = ["dependencies"]'}, [], ["-e ."], False),
        ({"pyproject.toml": '[tool.poetry.dependencies]\npandas = "^2"'}, [], ["-e ."], False),
        ({"pyproject.toml": '[tool.poetry.dependencies]\nsix = "^1"', "requirements.txt": "six"}, [], ["six"], False),
    ],
)
def test_what_a_pyproject_asks_for(read, files, installed, packages, itself):
    found = read(files, installed)
    assert (found.packages, found.itself) == (packages, itself)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "six\nKeras<3"}, "requirements.txt:2 asks for keras<3, but .* Keras 3.16.0"),
        ({"requirements.txt": "-r a.txt", "a.txt": "tensorflow_cpu==2.19.*"}, "a.txt:1 asks for tensorflow-cpu==2.19"),
        ({"pyproject.toml": '[project]\ndependencies = ["tensorflow[and-cuda]<2"]'}, "pyproject.toml asks for tensorf"),
        ({"requirements.txt": "-r gone.txt"}, "cannot read gone.txt"),
        ({"requirements.txt": "-r requirements.txt"}, "includes itself"),
        ({"pyproject.toml": "[project"}, "not valid TOML"),
        ({"pyproject.toml": '[project]\ndependencies = "six"'}, "must be a list"),
        ({"pyproject.toml": PROJECT + '[tool.uv.sources]\npandas = {path = "x"}'}, "uv export"),
    ],
)
def test_what_cannot_work_is_refused_before_any_host_is_asked(read, files, said):
    with pytest.raises(UsageError, match=said):
        read(files)


def test_a_host_takes_the_nearest_python_that_can_make_an_environment(tmp_path):
    def choose(given=None):
        return environments.choose_interpreter(RECIPE, given, {"PATH": str(tmp_path)})

    def put(name, version, has_pip=True):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{json.dumps([version, name, has_pip])}'")
        (tmp_path / name).chmod(0o755)

    put("python", "3.10")
    with pytest.raises(
        environments.BuildFailed, match=r"has Python 3\.10, which does not suit .* Install Python 3\.12"
    ):
        choose()
    put("python3.11", "3.11", has_pip=False)
    with pytest.raises(environments.BuildFailed, match=r"apt install python3\.11-venv"):
        choose()
    put("python3.13", "3.13")
    assert choose().version == "3.13"
    put("python3", "3.12")
    assert (choose().version, choose("python3.13").version) == ("3.12", "3.13")
    with pytest.raises(environments.BuildFailed, match=r"its python is Python 3\.10"):
        choose("python")
