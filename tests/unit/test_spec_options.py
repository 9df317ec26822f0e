"""The options of `up` as keys of the spec."""

import dataclasses
import re
import sys

import pytest

import wheels
from lab import ROOT
from tflaunch.config.messages import _section_in
from tflaunch.config.model import Spec
from tflaunch.errors import UsageError
from tflaunch.runs.flags import Flags
from tflaunch.runs.settings import resolve


@pytest.fixture
def settings(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("tflaunch.transports.slurm.in_allocation", lambda: False)

    def settings(spec, local=False, **flags):
        lab.write("cluster.yaml", spec)
        return resolve(Flags(lab.write("train.py", ""), **flags), local=local)[0]

    return settings


def keys(section=Spec, prefix=""):
    for name, field in section.model_fields.items():
        inner = None if prefix else _section_in(field.annotation)
        yield from [prefix + name] * (not inner or name == "hosts")
        yield from keys(inner, name + "[]" * (name == "hosts") + ".") if inner else ()


def test_every_option_has_a_key_and_the_manual_states_each_key_once():
    known = {key.removeprefix("recovery.").replace(".", "_") for key in keys()}
    options = {field.name.removeprefix("no_") for field in dataclasses.fields(Flags)}
    assert options - known <= {"script", "args", "module", "cluster"}
    rows = re.findall(r"(?m)^\| `([\w.\[\]]+)` \|", (ROOT / "docs/cluster-spec.md").read_text())
    assert sorted(rows) == sorted(keys())


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("cores: 3", {"cores": 3}),
        ("gpus: none", {"gpus": "none"}),
        ("gpus: [0]", {"gpus": "0"}),
        ("raw: yes", {"raw": True}),
        ("input: Shard", {"input": "shard"}),
        ("guard: false", {"no_guard": True}),
        ("gradient_check: off", {"no_gradient_check": True}),
        ("local_batchnorm: true", {"local_batchnorm": True}),
        ("allow_untested_keras: True", {"allow_untested_keras": True}),
    ],
)
def test_a_key_does_what_its_flag_does(settings, line, flags):
    assert settings(f"seed: 0\n{line}") == settings("", seed=0, **flags) != settings("seed: 0")


def test_a_flag_beats_the_spec(settings):
    spec = "{seed: 5, cores: 3, input: own, gpus: 0, guard: true, raw: false, local_python: /no/python}"
    flags = {"seed": 0, "cores": 1, "input": "slice", "gpus": "none", "no_guard": True, "raw": True}
    assert settings(spec, python=sys.executable, **flags) == settings("", python=sys.executable, **flags)


def test_the_local_interpreter_is_found_from_the_specs_folder(lab, settings):
    python = wheels.interpreter(lab.project / "specs/env")
    spec = lab.project / lab.write("specs/a.yaml", "local_python: env/bin/python\npython: remote")
    assert settings("", cluster=spec).hosts[0].python == python


def test_gpus_are_those_of_each_host_that_has_none_of_its_own(settings, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)  # ssh need not be there
    spec = "gpus: 2-3\nhosts: [a, {host: b, gpus: 1}, localhost]"
    assert [host.gpus for host in settings(spec).hosts] == [[2, 3], [1], [2, 3]]
    assert [host.gpus for host in settings(spec, gpus="0").hosts] == [[2, 3], [1], [0]]
    assert [host.gpus for host in settings(spec, gpus="none").hosts] == [[], [], []]
    assert settings(spec, local=True).hosts[0].gpus is None
    assert settings("gpus: none\nhosts: a", local=True).hosts[0].gpus == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("seed: -1", "cluster.yaml:1: seed: -1 is out of range"),
        ("cores: 0", "cores: 0 is out of range"),
        ("input: split", "not one of slice, shard, own"),
        ("raw: maybe", "raw: expected true or false"),
        ("setup: auto.", 'Did you mean "auto"'),
        ("no-guard: true", 'Write "guard: false"'),
        ("gpus: 7", "the spec's gpus: this machine has only GPU 0"),
        ("local_python: /no/python", "the spec's local_python: there is no program /no/python"),
    ],
)
def test_a_bad_value_names_its_key(settings, line, said):
    with pytest.raises(UsageError, match=said):
        settings(line)
