"""A script in a trial of `verify` must see what it sees under plain `python`, and leave the user's files as they were."""

import os
import shutil
import stat
import textwrap
from pathlib import Path

# The scripts call `see` for each observation. Plain `python` records them, and a trial holds its own against those.
SEEING = """
import difflib, json, os, sys
_seen, _top = [], os.getcwd()

def see(label, action):
    try:
        outcome = action()
    except Exception as error:
        outcome = type(error).__name__, getattr(error, "errno", None) or str(error)
    _seen.append(f"{label}: {outcome!r}".replace(_top, "TOP"))

def end():
    if "TFLAUNCH_RANK" not in os.environ:
        with open(os.environ["SEEN"], "w") as file:
            return json.dump(_seen, file)
    with open(os.environ["SEEN"]) as file:
        expected = json.load(file)
    assert _seen == expected, "\\n".join(list(difflib.unified_diff(expected, _seen, "python", "trial", n=2))[:30])
"""


def snapshot(folder):
    """Every name below a folder, with its mode, and with its target or its bytes, inode and times."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            facts = path.lstat()
            if stat.S_ISREG(facts.st_mode):
                content = path.read_bytes(), facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns
            else:
                content = path.is_symlink() and os.readlink(path)
            found[str(path.relative_to(folder))] = facts.st_mode, content
    return found


def assert_as_under_python(lab, python, source, **env):
    """The observations of a script that takes no step, which are the same on a copy of the project and in a trial."""
    script = lab.write("script.py", SEEING + textwrap.dedent(source) + "\nend()\n")
    record, copy = lab.project.with_name("seen.json"), lab.project.with_name("copy")
    shutil.copytree(lab.project, copy, symlinks=True)
    env = {"SEEN": str(record), **env}
    lab.run(script, program=python, cwd=copy, env=env)
    before = snapshot(lab.project)
    output = lab.run("verify", "--python", python, script, code=1, env=env)
    assert "takes no step" in output, output
    after = snapshot(lab.project)
    assert after == before, sorted({name for name, _ in after.items() ^ before.items()})
    return record.read_text()


def assert_that_libraries_see_their_changes(lab, python, *groups, **env):
    """Each case runs in a folder where an earlier run of it has left its files, and in an empty one."""
    lab.copy("library_files.py")
    env = {"PYTHONDONTWRITEBYTECODE": "1", "MPLCONFIGDIR": str(lab.project.with_name("matplotlib")), **env}
    earlier = f"import library_files; library_files.run({groups}, 'used', 1, lambda label, action: action())"
    lab.run("-c", earlier, program=python, env=env)
    source = f"""
    import library_files
    for folder in ("used", "new"):
        library_files.run({groups}, folder, 2, see)
    """
    seen = assert_as_under_python(lab, python, source, **env)
    assert "Error'," not in seen, "a case failed under plain python"
