"""Writing Keras's `.keras` and `.weights.h5` files from a checkpoint and its blueprint, one array at a time."""

from __future__ import annotations

import io
import itertools
import math
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py  # type: ignore[import-untyped]
import ml_dtypes  # noqa: F401  # gives NumPy the names of bfloat16 and its kin
import numpy as np

from tflaunch.store import checkpoints
from tflaunch.store.blueprints import WEIGHTS, Blueprint


@dataclass
class Opened:
    """A checkpoint that has passed its checksums. Its open file outlasts the checkpoint's removal."""

    content: dict[str, Any]
    file: IO[bytes]

    def __post_init__(self) -> None:
        self._layout = [(np.dtype(dtype), shape) for dtype, shape in self.content["layout"]]
        self._offsets = [0, *itertools.accumulate(dtype.itemsize * math.prod(shape) for dtype, shape in self._layout)]

    @classmethod
    def at(cls, checkpoint: Path) -> Opened:
        content = checkpoints.read_manifest(checkpoint)
        return cls(content, checkpoints.open_blob(checkpoint, content["arrays"]))

    def array(self, index: int) -> Any:
        (dtype, shape), size = self._layout[index], self._offsets[index + 1] - self._offsets[index]
        try:
            self.file.seek(self._offsets[index])
            return np.frombuffer(self.file.read(size), dtype).reshape(shape)
        except (OSError, ValueError):  # NFS does not keep a file that another machine has removed
            raise checkpoints.Damaged("it could not be read to its end") from None

    def close(self) -> None:
        self.file.close()


def write_weights(source: Opened, blueprint: Blueprint, target: IO[bytes]) -> None:
    with h5py.File(target, "w") as file:
        for entry in blueprint["groups"]:
            group = file.require_group(f"{entry['path']}/vars".lstrip("/"))
            if entry["name"]:
                group.attrs["name"] = entry["name"]
            for key, index in entry["values"].items():
                dataset = group.create_dataset(key, data=(array := source.array(index)))
                if array.dtype.name == "bfloat16":
                    dataset.attrs["dtype"] = "bfloat16"


def write_model(source: Opened, blueprint: Blueprint, target: IO[bytes], scratch: Path) -> None:
    assert blueprint["archive"] is not None
    with (
        zipfile.ZipFile(io.BytesIO(source.array(blueprint["archive"]).tobytes())) as outline,
        zipfile.ZipFile(target, "w") as archive,
        tempfile.TemporaryFile(dir=scratch) as weights,
    ):
        for name in outline.namelist():
            archive.writestr(name, outline.read(name))
        write_weights(source, blueprint, weights)
        weights.seek(0)
        with archive.open(WEIGHTS, "w", force_zip64=True) as entry:
            entry.writelines(iter(lambda: weights.read(2**20), b""))
