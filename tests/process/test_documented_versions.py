"""The versions that the docs and messages tell people to install, against the records of installed packages."""

import re
import sys
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import samples
from lab import ROOT
from tflaunch.supervisor.policy.faults import KNOWN_ERRORS

PROJECT = (ROOT / "pyproject.toml").read_text()
OLDEST_PYTHON = re.search(r'requires-python = ">=(.*)"', PROJECT)[1]
LISTED = re.search(r"(?ms)^dependencies = \[(.*?)^\]", PROJECT)[1]
ALLOWED = {one.name: one.specifier for one in map(Requirement, re.findall(r'"(.*)"', LISTED))}


def pins(text):
    return re.findall(r"\b(tensorflow|keras)(?:\[[\w-]+\])?==([\d.*]*[\d*])", text)


@pytest.mark.parametrize("page", ["docs/environments.md"])
def test_the_setup_of_hosts_gives_every_python_the_same_versions(page):
    text = (ROOT / page).read_text()
    commands = re.findall(r"pip install .*", text)
    assert commands and all({name for name, _ in pins(command)} == {"tensorflow", "keras"} for command in commands)
    assert len(set(pins(text))) == 2
    folders = [*samples.apart("oldest-keras").split(":"), *sys.path]
    for name, pin in pins(text):
        assert re.fullmatch(r"\d+\.\d+\.\d+", pin), "a host that is set up later would get another version"
        assert pin in ALLOWED[name]
        series = Version(pin).release[:2]
        known = [one for one in distributions(name=name, path=folders) if Version(one.version).release[:2] == series]
        assert known, f"no {name} of the series of {pin} is installed, so nothing says which Python it needs"
        assert OLDEST_PYTHON in SpecifierSet(known[0].metadata["Requires-Python"])


def test_the_tensorflow_that_suits_metal_is_allowed_and_tested():
    (advised,) = pins(" ".join(meaning for *_, meaning in KNOWN_ERRORS if "tensorflow-metal" in meaning))
    assert advised[1].replace("*", "0") in ALLOWED["tensorflow"]
    assert advised in pins((ROOT / "scripts/setup-oldest-python").read_text())


def test_installing_beside_the_oldest_tensorflow_replaces_none_of_its_packages():
    folder = samples.apart("oldest-tensorflow", by="setup-oldest-python").split(":")[0]
    shared = {one.name.lower(): one.version for one in distributions(path=[folder]) if one.name.lower() in ALLOWED}
    assert {"tensorflow", "keras", "wrapt"} <= shared.keys()
    assert [name for name, version in shared.items() if version not in ALLOWED[name]] == []
