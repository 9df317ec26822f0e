"""`verify` runs a script several times, and must remove or replace nothing of the user's, however the script asks."""

import sys
import textwrap

import pytest

from lab import ROOT, need

OLDEST_PYTHON = ROOT / ".venv/oldest-python/bin/python"

WAYS = """
    import os, shutil, tempfile
    from pathlib import Path

    def new():
        Path("new").write_text("new")
        return "new"

    shutil.rmtree(path="out")
    shutil.rmtree(Path("out"), ignore_errors=True)
    os.makedirs(name="out")
    Path("out/empty").mkdir(parents=True)
    os.remove(path="out/kept")
    os.unlink(b"out/kept")
    os.unlink("kept", dir_fd=os.open("out", os.O_RDONLY))
    os.truncate("out/kept", 0)
    os.removedirs("out/empty")
    os.renames("out/kept", "moved")
    os.replace(src=new(), dst="out/kept")
    shutil.move(src="out", dst="moved")
    shutil.move(new(), "out/kept")
    Path("out/kept").unlink()
    Path("out/empty").rmdir()
    Path("out/kept").rename(target="moved")
    Path(new()).replace("out/kept")
    list(map(os.remove, ["out/kept"]))
    eval(compile("shutil.rmtree('out')", "/site-packages/library.py", "exec"))

    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, "file").touch()
    assert not os.path.exists(folder)
    Path(new()).rename("downloaded")
    assert Path("downloaded").read_text() == "new"
"""

OF_TENSORFLOW = """
    import tensorflow as tf
    tf.io.gfile.rmtree("out")
    tf.io.gfile.remove(path="out/kept")
    tf.io.gfile.rename(new(), "out/kept", overwrite=True)
"""


@pytest.mark.parametrize(
    ("python", "more"),
    [(OLDEST_PYTHON, ""), pytest.param(sys.executable, OF_TENSORFLOW, marks=pytest.mark.slow)],
    ids=["python 3.10", "with tensorflow"],
)
def test_no_way_of_removing_a_file_gets_through(light, python, more):
    need(python != OLDEST_PYTHON or OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")
    light.write("out/kept", "precious")
    (light.project / "out/empty").mkdir()
    script = light.write("script.py", textwrap.dedent(WAYS + more))
    assert "takes no step" in light.run("verify", "--python", python, script, code=1)
    assert sorted(path.name for path in (light.project / "out").iterdir()) == ["empty", "kept"]
    assert (light.project / "out/kept").read_text() == "precious" and not (light.project / "moved").exists()
