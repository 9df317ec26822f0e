"""Real data for the tests of the workloads, whole and in small slices."""

import csv
import gzip
import os
import shutil
import socket
import struct
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lab import ROOT, need

WORKLOADS = ROOT / "workloads"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def shared(name):
    path = ROOT / "../shared/data" / name
    need(path.exists(), f"../shared/data/{name}")
    return path


def fashion():
    need(FASHION.exists(), "Debian's dataset-fashion-mnist")
    return FASHION


def apart(*names, by="setup-apart"):
    """A PYTHONPATH with packages whose pins clash with the project's."""
    folders = [ROOT / ".venv/apart" / name for name in names]
    need(all((folder / ".installed").exists() for folder in folders), f"scripts/{by} to have run")
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("uint8").tobytes()


def fashion_split(split, count):
    with gzip.open(fashion() / f"{split}-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + count * 784), "uint8", offset=16).reshape(count, 28, 28)
    with gzip.open(fashion() / f"{split}-labels-idx1-ubyte.gz") as file:
        return images, np.frombuffer(file.read(8 + count), "uint8", offset=8)


def write_fashion(folder, train, test):
    folder.mkdir()
    for split, count in (("train", train), ("t10k", test)):
        images, labels = fashion_split(split, count)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(labels))
    return folder


def reviews(count):
    with gzip.open(shared("imdb-subset.csv.gz"), "rt", encoding="utf-8", newline="") as file:
        return [(row["text"], int(row["label"])) for _, row in zip(range(count), csv.DictReader(file), strict=False)]


def write_reviews(path, count):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *reviews(count)])
    return path


def write_photos(name, folder, **per_class):
    """Unpack `cifar10` or `flowers`. With `train=3`, only three training photos of each class."""
    with tarfile.open(shared(f"{name}-subset.tar.gz")) as archive:
        groups = {}
        for member in archive:
            if member.isfile() and member.name.endswith(".jpg"):
                _, split, label, file = Path(member.name).parts
                group = groups.setdefault((split, label), [])
                if len(group) < per_class.get(split, 10**9):
                    group.append(file)
                    (folder / split / label).mkdir(parents=True, exist_ok=True)
                    with open(folder / split / label / file, "wb") as target:
                        shutil.copyfileobj(archive.extractfile(member), target)
    return folder


@contextmanager
def no_network(cache):
    """Variables that give an empty cache, and send every request to a port of ours that refuses it."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        names = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1"}
        yield {**names, **{name.upper(): value for name, value in names.items()}, "KERAS_HOME": str(cache)}
