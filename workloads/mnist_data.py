"""MNIST, or any set in its IDX format such as Fashion-MNIST, for mnist_cnn.py and mnist_serving.py."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import common
import numpy as np

URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
SHA256 = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
DATA = "a folder of the four IDX files, gzipped or not"
CLASSES = 10

Split = tuple[np.ndarray, np.ndarray]


def read_idx(folder: Path, name: str, dimensions: int) -> np.ndarray:
    # Some copies have a dot before `idx`.
    paths = [path for end in ("", ".gz") for path in folder.glob(f"{name}[-.]idx{dimensions}-ubyte{end}")]
    path = next(filter(Path.is_file, paths), None)
    if not path:
        raise ValueError(f"{folder}: found no {name}-idx{dimensions}-ubyte. Pass --data with {DATA}.")
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (EOFError, OSError, zlib.error):
        raise ValueError(f"{path}: the file is cut short or damaged. Copy it again.") from None
    start = 4 + 4 * dimensions
    if len(raw) < start or raw[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError(f"{path}: this is not an IDX file of {name.partition('-')[2]}. Copy it again.")
    shape = struct.unpack(f">{dimensions}I", raw[4:start])
    if len(raw) - start != math.prod(shape):
        raise ValueError(f"{path}: found {len(raw) - start} bytes of data, not {math.prod(shape)}. Copy it again.")
    return np.frombuffer(raw, "uint8", offset=start).reshape(shape)


def read_split(folder: Path, split: str) -> Split:
    images, labels = read_idx(folder, f"{split}-images", 3), read_idx(folder, f"{split}-labels", 1)
    if images.shape[1:] != (28, 28):
        raise ValueError(f"{folder}: the {split} images must be 28x28, not {images.shape[2]}x{images.shape[1]}")
    if len(images) != len(labels) or len(images) < 2:
        raise ValueError(
            f"{folder}: {split} has {len(images)} images and {len(labels)} labels. It needs as many of each, 2 or more."
        )
    if labels.max() >= CLASSES:
        raise ValueError(f"{folder}: the {split} labels must be from 0 to {CLASSES - 1}, and one is {labels.max()}")
    return images, labels


def load(folder: Path | None) -> tuple[Split, Split]:
    """The training and test splits: 28x28 images of bytes, and labels."""
    if folder:
        return read_split(folder, "train"), read_split(folder, "t10k")
    with np.load(common.download(URL, SHA256, DATA)) as file:
        return (file["x_train"], file["y_train"]), (file["x_test"], file["y_test"])
