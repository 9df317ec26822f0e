"""Running the user's code as it was launched.

Each source file is copied at its first import. Every worker and every automatic restart then runs the copy, so edits
made during a run wait for `tflaunch restart`.
"""

import hashlib
import importlib.util
import linecache
import os
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from tflaunch.store.files import write_atomically
from tflaunch.worker.core.frames import is_user_file
from tflaunch.worker.core.runtime import per_run, run

_loaded = per_run(dict[str, bytes])  # each file's digest


def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
    return compile_pinned(loader.path) if is_user_file(loader.path) else original(loader, name)


def read_pinned(path: str) -> bytes:
    copy = run.paths.pinned_source(run.settings.launch, os.path.realpath(path))
    with suppress(OSError):
        return copy.read_bytes()
    source = Path(path).read_bytes()
    with suppress(OSError):
        copy.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(copy, source)
    return source


def compile_pinned(path: str) -> CodeType:
    source = read_pinned(path)
    _loaded()[path] = hashlib.sha256(source).digest()
    code = compile(source, path, "exec", dont_inherit=True)
    show_as(path, importlib.util.decode_source(source))
    return code


def register(name: str, source: str) -> None:
    """Take in code that has no file of its own, such as a notebook's cell. Its name may tell its place."""
    _loaded()[name] = hashlib.sha256(ascii((os.path.basename(name), source)).encode()).digest()
    show_as(name, source)


def show_as(name: str, source: str) -> None:
    """Tracebacks and AutoGraph read lines from here. An entry without a time is never checked against the disk."""
    linecache.cache[name] = (len(source), None, [line + "\n" for line in source.removesuffix("\n").split("\n")], name)


def loaded() -> list[str]:
    return list(_loaded())


def digest() -> str:
    """Changes when the user edits any of the code loaded so far."""
    return hashlib.sha256(b"".join(sorted(_loaded().values()))).hexdigest()
