"""Reading the `.wandb` file in which W&B keeps a run's records. The package has no reader for it in Python.

It is LevelDB's log format behind a header: blocks of 32 KiB, and records in fragments that do not cross them.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

HEADER = b":W&B\xe1\xbe\x00"
BLOCK = 2**15
FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
WHOLE, LAST = 1, 4


class UnknownFormat(Exception):
    pass


class Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, len(HEADER)

    def records(self) -> Iterator[Any]:
        """Those that have come since the last call, up to one that is cut short or damaged."""
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            if not HEADER.startswith(file.read(len(HEADER))):
                raise UnknownFormat(self._path)
            position, parts = self._offset, []
            while True:
                if (room := -position % BLOCK) < FRAGMENT.size:
                    position += room
                file.seek(position)
                if len(head := file.read(FRAGMENT.size)) < FRAGMENT.size:
                    return
                checksum, length, kind = FRAGMENT.unpack(head)
                parts.append(file.read(length))
                if checksum != zlib.crc32(parts[-1], zlib.crc32(bytes([kind]))):
                    return
                position += FRAGMENT.size + length
                if kind in (WHOLE, LAST):
                    self._offset, data, parts = position, b"".join(parts), []
                    yield Record.FromString(data)
