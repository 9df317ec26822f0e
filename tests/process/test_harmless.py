"""A trial of `verify` sees its own changes to files, and the user does not. pathlib differs before Python 3.11."""

import os
import random
import shutil
import signal
import sys

import pytest

from lab import OLDEST_PYTHON, need, thorough, until
from removals import assert_that_verify_removes_nothing
from trial_files import assert_as_under_python, assert_that_libraries_see_their_changes, snapshot


@pytest.fixture(params=["this", "oldest"])
def python(request):
    if request.param == "this":
        return sys.executable
    need(OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")
    return str(OLDEST_PYTHON)


def test_no_way_of_removing_a_file_gets_through_verify(light, python):
    assert_that_verify_removes_nothing(light, python)


@pytest.mark.thorough
def test_archives_logs_temporary_files_and_databases(light, python):
    assert_that_libraries_see_their_changes(light, python, "standard")


def grow(folder, draw, depth=0):
    folder.mkdir()
    for name in "abc":
        kind = draw.choice(["file", "folder", "folder", "folder", "link", None] if depth < 2 else ["file", None])
        if kind == "file":
            (folder / name).write_text(f"the user's {draw.random()}")
        elif kind == "folder":
            grow(folder / name, draw, depth + 1)
        elif kind == "link":
            (folder / name).symlink_to(draw.choice(["a", "b/c", "c/a"]))


@pytest.mark.parametrize("seeds", [range(15), thorough(range(15, 300))], ids=["few", "many"])
def test_random_operations_give_what_they_give_on_a_copy(light, python, seeds):
    for seed in seeds:
        grow(light.project / f"case-{seed}", random.Random(seed))
    light.copy("random_files.py")
    source = "sys.dont_write_bytecode = True\nimport random_files\nrandom_files.run_cases(60, see)"
    assert assert_as_under_python(light, python, source).count("at the end: [") == len(seeds)


def test_children_and_other_programs_see_what_is_new(light):
    light.write("kept", "precious")
    source = """
    import multiprocessing, subprocess
    from pathlib import Path

    def work(number):
        with open("kept", "a") as file:
            file.write("+")
        os.makedirs("new/inner", exist_ok=True)
        Path(f"new/inner/{number}").write_text(str(number))

    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(work, range(9))
    see("the children's", lambda: (Path("kept").read_text(), sorted(os.listdir("new/inner"))))
    os.rename("kept", "moved")
    see("a program's", lambda: subprocess.check_output("cat moved new/inner/3 | tee new/both", shell=True))
    see("its file", Path("new/both").read_text)
    Path("generated.py").write_text("VALUE = 5")
    sys.dont_write_bytecode = True
    see("a module", lambda: __import__("generated").VALUE)
    """
    seen = assert_as_under_python(light, sys.executable, source)
    assert "its file: 'precious+++++++++3'" in seen and "a module: 5" in seen


@pytest.mark.thorough
def test_the_permissions_of_an_ordinary_user_hold(light):
    light.write("closed/file", "precious")
    light.write("open/fixed", "precious")
    for name, mode in (("closed", 0o555), ("open/fixed", 0o444)):
        (light.project / name).chmod(mode)
    if os.geteuid() == 0:
        need(shutil.which("setpriv"), "setpriv")
        light.prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    source = """
    from pathlib import Path
    for path in map(Path, ("closed/new", "closed/file", "open/fixed")):
        see(f"write {path}", lambda: path.write_text("new"))
        see(f"remove {path}", path.unlink)
    os.makedirs("made/inner")
    os.chmod("made", 0o500)
    see("in a new folder", lambda: os.rmdir("made/inner"))
    """
    assert assert_as_under_python(light, sys.executable, source).count("PermissionError") == 4


@pytest.mark.parametrize("ending", [signal.SIGINT, thorough(signal.SIGHUP), thorough(signal.SIGTERM)])
def test_an_interrupted_trial_leaves_nothing(light, ending):
    script = light.write("script.py", "import os, signal; os.mkdir('out'); open('out/begun', 'w'); signal.pause()")
    before = snapshot(light.project)
    process = light.start("verify", script)
    until((light.project / "out/begun").exists)
    process.send_signal(ending)
    light.finish(process, code=130)
    assert snapshot(light.project) == before
