"""Room on the disk, taken while there is some, for how a run stands once its journal can no longer grow."""

import json
import os
import zlib
from contextlib import suppress
from dataclasses import asdict

from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary

SIZE = 2**16


def read(paths: RunPaths, earlier: Summary | None) -> Summary | None:
    """None while the journal is whole. What is being written fails zlib's checksum, and the earlier one stands."""
    try:
        data = paths.reserve.read_bytes()
        return Summary.from_dict(json.loads(zlib.decompress(data))) if any(data[:1]) else None
    except OSError:
        return None
    except (zlib.error, ValueError, LookupError, TypeError):
        return earlier


class Reserve:
    def __init__(self, paths: RunPaths) -> None:
        self._path = paths.reserve
        self._fd: int | None = None
        self._may_be_used = True
        with suppress(OSError):
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            size = os.fstat(self._fd).st_size
            os.pwrite(self._fd, bytes(max(0, SIZE - size)), size)

    def keep(self, summary: Summary) -> None:
        facts = asdict(summary)
        for failure in facts["failures"][:-1]:  # or their tracebacks could outgrow the room
            failure["detail"] = ""
        self._may_be_used = True
        self._write(zlib.compress(json.dumps(facts).encode()))

    def clear(self) -> None:
        if self._may_be_used:
            self._may_be_used = False
            self._write(bytes(1))

    def _write(self, data: bytes) -> None:
        """In place, which takes no new block."""
        if self._fd is not None:
            with suppress(OSError):
                os.pwrite(self._fd, data, 0)

    def close(self, *, remove: bool) -> None:
        if self._fd is not None:
            os.close(self._fd)
        if remove:
            with suppress(OSError):
                self._path.unlink()
