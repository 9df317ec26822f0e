"""Names for disks, by which two machines or containers can tell that a path is the same file for both."""

import functools
import hashlib
import os
from contextlib import suppress
from pathlib import Path

_OVER_A_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "panfs", "wekafs", "fuse.", "virtiofs")


def name_mounts(table: str, machine: str) -> list[tuple[str, str]]:
    """From Linux's `mountinfo`: each mount point, innermost first, with a name for what is mounted there."""
    named = {}
    for line in table.splitlines():
        (_, _, device, root, folder, *_), (kind, source, *_) = (half.split(" ") for half in line.split(" - ", 1))
        is_remote = kind.startswith(_OVER_A_NETWORK) and not source.startswith("/dev/")
        name = f"{source} {root}" if is_remote else f"{machine} {device} {root}"
        named[folder.replace(r"\040", " ").rstrip("/") + "/"] = hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
    return sorted(named.items(), reverse=True)


@functools.cache
def mounts() -> list[tuple[str, str]]:
    """Those of this process. None are known on macOS."""
    with suppress(OSError, ValueError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        return name_mounts(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()), machine)
    return []


@functools.lru_cache(maxsize=256)
def _disk_of_folder(folder: str) -> str:
    real = os.path.realpath(folder).rstrip("/") + "/"
    return next((name for point, name in mounts() if real.startswith(point)), "")


def disk_of(path: str) -> str:
    return _disk_of_folder(path if any(point == path + "/" for point, _ in mounts()) else os.path.dirname(path))
