"""Reads a folder of images as scripts do, with tflaunch's patches on and off by turns, and writes the seconds."""

from __future__ import annotations

import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from tflaunch.worker.patches.registry import for_files

PARTS = 50  # the sides take turns after each, so that a drift in the machine's speed favours neither


@contextmanager
def unpatched() -> Iterator[None]:
    """Put the originals back in place of the patches of files."""
    with ExitStack() as undo:
        for package in ("python", "tensorflow"):
            for owner, names in (patch.resolve() for patch in for_files.PATCHES[package]):
                for name in names:
                    undo.callback(setattr, owner, name, patched := getattr(owner, name))
                    setattr(owner, name, inspect.unwrap(patched))
        assert inspect.isbuiltin(open)
        yield


def by_keras(folder: Path) -> None:
    for _ in keras.utils.image_dataset_from_directory(folder, image_size=(32, 32), batch_size=100, verbose=False):
        pass


def by_pillow(folder: Path) -> None:
    for path in folder.glob("*/*.jpg"):
        with Image.open(path) as image:
            np.asarray(image)


def as_bytes(folder: Path) -> None:
    for path in folder.glob("*/*.jpg"):
        path.read_bytes()


def seconds(read: Callable[[Path], None], top: Path) -> list[float]:
    totals = [0.0, 0.0]
    for part in range(PARTS):
        for side in (part % 2, 1 - part % 2):
            with unpatched() if side else ExitStack():
                began = time.perf_counter()
                read(top / str(part))
                totals[side] += time.perf_counter() - began
    return totals


if __name__ == "__main__":
    images, output, repeats = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    with open(output.with_suffix(".log"), "w"):  # as a script holds its log open
        ways = (by_keras, by_pillow, as_bytes)
        times = {read.__name__: [seconds(read, images) for _ in range(repeats)] for read in ways}
    output.with_suffix("." + os.environ["TFLAUNCH_RANK"]).write_text(json.dumps(times))
