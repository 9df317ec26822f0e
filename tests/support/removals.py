"""`verify` runs a script several times, and must remove or replace nothing of the user's, however the script asks."""

import textwrap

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


def assert_that_verify_removes_nothing(lab, python, more=""):
    lab.write("out/kept", "precious")
    (lab.project / "out/empty").mkdir()
    script = lab.write("script.py", textwrap.dedent(WAYS + more))
    assert "takes no step" in lab.run("verify", "--python", python, script, code=1)
    assert sorted(path.name for path in (lab.project / "out").iterdir()) == ["empty", "kept"]
    assert (lab.project / "out/kept").read_text() == "precious" and not (lab.project / "moved").exists()
