"""Random file operations in each folder `case-SEED`. `see` comes from `trial_files.SEEING`."""

import glob
import os
import random
import shutil
import stat
from pathlib import Path


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def beside(folder, action):
    fd = os.open(folder, os.O_RDONLY)
    try:
        return action(fd)
    finally:
        os.close(fd)


def inside(folder, action):
    back = os.getcwd()
    os.chdir(folder)
    try:
        return os.getcwd(), action()
    finally:
        os.chdir(back)


def facts(found):
    return oct(found.st_mode), stat.S_ISREG(found.st_mode) and found.st_size


def entries(folder):
    with os.scandir(folder) as listing:
        return sorted((e.path, e.is_symlink(), e.is_dir(follow_symlinks=False), os.path.isfile(e)) for e in listing)


def everything():
    paths = sorted(Path(top, name) for top, folders, files in os.walk(".") for name in folders + files)
    return [(str(p), os.readlink(p) if p.is_symlink() else p.is_dir() or p.read_text()) for p in paths]


# Each is given two paths, a single name and a text.
OPERATIONS = {
    "write": lambda p, q, name, text: write(p, "w", text),
    "append": lambda p, q, name, text: write(os.fsencode(p), "a", text),
    "update": lambda p, q, name, text: write(p, "r+", text[0]),
    "create": lambda p, q, name, text: write(p, "x", text),
    "write_text": lambda p, q, name, text: Path(p).write_text(text),
    "touch": lambda p, q, name, text: Path(p).touch(),
    "truncate": lambda p, q, name, text: os.truncate(p, len(text) % 3),
    "chmod": lambda p, q, name, text: os.path.isfile(p) and Path(p).chmod(0o600 + len(text) % 2 * 0o140),
    "utime": lambda p, q, name, text: os.path.isfile(p) and (os.utime(p, (5, 7)), os.path.getmtime(p)),
    "mkdir": lambda p, q, name, text: Path(p).mkdir(),
    "makedirs": lambda p, q, name, text: os.makedirs(p, exist_ok=True),
    "remove": lambda p, q, name, text: os.remove(p),
    "unlink": lambda p, q, name, text: Path(p).unlink(),
    "rmdir": lambda p, q, name, text: Path(p).rmdir(),
    "rmtree": lambda p, q, name, text: shutil.rmtree(p),
    "rename": lambda p, q, name, text: os.rename(p, q),
    "replace": lambda p, q, name, text: str(Path(p).replace(q)),
    "move": lambda p, q, name, text: shutil.move(p, name),
    "copy": lambda p, q, name, text: shutil.copy2(p, q),
    "copytree": lambda p, q, name, text: shutil.copytree(p, f"copy-{name}", symlinks=True),
    "symlink": lambda p, q, name, text: os.symlink(q, p),
    "remove_at": lambda p, q, name, text: beside(p, lambda fd: os.unlink(name, dir_fd=fd)),
    "mkdir_at": lambda p, q, name, text: beside(p, lambda fd: os.mkdir(name, dir_fd=fd)),
    "rename_at": lambda p, q, name, text: beside(p, lambda fd: os.rename(name, q, src_dir_fd=fd)),
    "list_at": lambda p, q, name, text: beside(p, lambda fd: sorted(os.listdir(fd))),
    "chdir": lambda p, q, name, text: inside(p, lambda: (write(name, "a", text), sorted(os.listdir()))),
    "read": lambda p, q, name, text: Path(p).read_text(),
    "stat": lambda p, q, name, text: (facts(os.lstat(p)), facts(Path(p).stat())),
    "ask": lambda p, q, name, text: (os.path.exists(p), os.access(p, os.R_OK), Path(p).is_dir(), os.path.realpath(p)),
    "list": lambda p, q, name, text: (sorted(os.listdir(os.fsencode(p))), entries(p)),
    "glob": lambda p, q, name, text: (sorted(glob.glob(f"{p}/*/*")), sorted(map(str, Path(p).glob(f"*/{name}")))),
}


def run_case(seed, count, see):
    draw = random.Random(seed)

    def path():
        names = draw.choices("abc", k=draw.choice([1, 1, 1, 2, 2, 3]))
        return os.path.join(draw.choice(["", "", "", ".", os.getcwd(), f"../case-{seed}"]), *names)

    for number in range(count):
        kind, arguments = draw.choice(list(OPERATIONS)), (path(), path(), draw.choice("abc"), str(number) * 2)
        see(f"{seed} {kind} {arguments}", lambda kind=kind, arguments=arguments: OPERATIONS[kind](*arguments))
    see(f"{seed} at the end", everything)


def run_cases(count, see):
    for case in sorted(glob.glob("case-*")):
        inside(case, lambda case=case: run_case(int(case.partition("-")[2]), count, see))
