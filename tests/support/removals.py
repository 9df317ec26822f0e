"""`verify` runs a script several times, and must remove or replace nothing of the user's, however the script asks."""

from trial_files import assert_as_under_python

# Each is given a folder of its own, with the file `out/kept` and the folder `out/empty`.
WAYS = [
    'shutil.rmtree(path="out")',
    'shutil.rmtree(Path("out"), ignore_errors=True)',
    'shutil.rmtree("out"); os.makedirs(name="out"); Path("out/empty").mkdir(parents=True)',
    'os.remove(path="out/kept")',
    'os.unlink(b"out/kept")',
    'os.unlink("kept", dir_fd=os.open("out", os.O_RDONLY))',
    'os.truncate("out/kept", 0)',
    'os.removedirs("out/empty")',
    'os.renames("out/kept", "moved")',
    'os.replace(src=new(), dst="out/kept")',
    'shutil.move(src="out", dst="moved")',
    'shutil.move(new(), "out/kept")',
    'Path("out/kept").unlink()',
    'Path("out/empty").rmdir()',
    'Path("out/kept").rename(target="moved")',
    'Path(new()).replace("out/kept")',
    'list(map(os.remove, ["out/kept"]))',
    """eval(compile("shutil.rmtree('out')", "/site-packages/library.py", "exec"))""",
    'with tempfile.TemporaryDirectory(dir=".") as folder: Path(folder, "file").touch()',
    'Path(new()).rename("downloaded")',
    'open(file="out/kept", mode="w").close()',
    'os.write(os.open(path="out/kept", flags=os.O_WRONLY), b"x")',
    'os.link("out/kept", "twin"); Path("twin").write_text("both")',
    'os.symlink("out/kept", "twin"); Path("twin").write_text("both")',
    'os.rename("out/kept", "moved"); open("moved", "a").write("more")',
]

SCRIPT = """
import shutil, tempfile
from pathlib import Path

def new():
    Path("new").write_text("new")
    return "new"

for number, way in enumerate(ways):
    os.chdir(f"way-{number}")
    exec(way)
    see(way, lambda: sorted((str(path), path.is_dir() or path.read_text()) for path in Path().rglob("*")))
    os.chdir("..")
"""


def assert_that_verify_removes_nothing(lab, python):
    for number in range(len(WAYS)):
        lab.write(f"way-{number}/out/kept", "precious")
        (lab.project / f"way-{number}/out/empty").mkdir()
    seen = assert_as_under_python(lab, python, f"ways = {WAYS!r}\n{SCRIPT}")
    assert "('downloaded', 'new')" in seen and "Error" not in seen
