"""Every patch has its target under the oldest and the newest Keras that tflaunch supports."""

import pytest

import samples

RESOLVE = """
import keras
from tflaunch.worker.core import upstream
from tflaunch.worker.patches import registry

tables = [registry.table(package) for package in ("python", *registry.PACKAGES)]
patches = [patch for table in tables for group in table.values() for patch in group]
assert all(patch.why for patch in patches)
print("resolved", sum(len(patch.resolve()[1]) for patch in patches))
print("is", {upstream.OLDEST: "oldest", upstream.NEWEST: "newest"}.get(upstream.keras_release()))
"""


@pytest.mark.parametrize("which", ["oldest", "newest"])
def test_every_target_is_there(lab, which):
    env = {"PYTHONPATH": samples.apart("oldest-keras")} if which == "oldest" else {}
    output = lab.python("-c", RESOLVE, env=env)
    assert int(output.partition("resolved ")[2].split()[0]) > 150
    assert f"is {which}" in output or "keras-3." in lab.env.get("PYTHONPATH", ""), (
        "or scripts/test-keras-range chose it"
    )
