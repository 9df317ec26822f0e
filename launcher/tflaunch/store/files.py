"""File operations that hold under a kill or a race."""

import errno
import fcntl
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def write_atomically(path: Path, data: bytes, mode: int = 0o600, *, keep_time: bool = False) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
        if keep_time:
            old = path.stat()
            os.utime(temporary, ns=(old.st_atime_ns, old.st_mtime_ns))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def append_record(path: Path, record: object) -> None:
    """Add a line of JSON, if the disk takes it."""
    with suppress(OSError), open(path, "a") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> Iterator[Any]:
    """Those that were appended, up to one that is torn."""
    with suppress(OSError, ValueError):
        yield from map(json.loads, path.read_text().splitlines())


def read_end(path: Path, size: int, start: int = 0) -> str:
    """The last `size` bytes, but none before `start`. Empty if the file cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - size))
        return file.read(size).decode(errors="replace")
    return ""


def try_lock(path: Path) -> int | None:
    """Take a lock without waiting. It lasts until the descriptor is closed in every process that inherits it."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def is_held(lock: Path) -> bool:
    """It writes nothing, so it works on a folder that is read-only, full or being deleted."""
    try:
        with open(lock, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def is_environment(folder: str | Path) -> bool:
    """A virtual environment, or one of conda's."""
    return os.path.exists(os.path.join(folder, "pyvenv.cfg")) or os.path.isdir(os.path.join(folder, "conda-meta"))


def is_at(path: Path, fd: int) -> bool:
    """Whether the path still leads to an open file. A disk's passing error does not count as a deletion."""
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile would keep the lock past close
        os.close(fd)
