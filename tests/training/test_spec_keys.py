"""Commands that lack a flag, under a spec that gives its key."""

import pytest


@pytest.mark.thorough
def test_verify_and_doctor_are_not_raw_under_a_raw_spec(lab):
    lab.write("cluster.yaml", "{workers: 2, raw: true, cores: 1, seed: 3}")
    lab.run("verify", "--steps", 2, lab.script("net().fit(X, Y, epochs=2, verbose=0)"))
    assert ["all", "all-reduce", "ok"] in [line.split()[:3] for line in lab.run("doctor").splitlines()]
