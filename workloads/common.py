"""What the example scripts share: options, one-line errors, the output folder and downloads. Copy it with them."""

import argparse
import fcntl
import hashlib
import http.client
import os
import sys
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp"}


def fail(message: object) -> NoReturn:
    print("error:", *str(message).split(), file=sys.stderr)
    sys.exit(2)


@contextmanager
def reporting_bad_input() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = {"PIL": "pillow", "keras_hub": "keras-hub"}.get(error.name or "", error.name)
        fail(f"a package is missing. Run: pip install {package}")
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else error)
    except (argparse.ArgumentTypeError, ValueError) as error:
        fail(error)


def whole_number(least: int, most: int = 2**31 - 1, name: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{name} must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(message)


def training_options(description: str | None, *, data: str, epochs: int, batch_size: int) -> Parser:
    parser = Parser(description=description)
    parser.add_argument("--data", type=Path, help=f"{data} (default: download the public set)")
    parser.add_argument("--epochs", type=whole_number(1), default=epochs, help="passes over the data (%(default)s)")
    parser.add_argument("--batch-size", type=whole_number(1), default=batch_size, help="rows in a step (%(default)s)")
    parser.add_argument("--seed", type=whole_number(0), default=0, help="seeds all that is random (%(default)s)")
    return parser


def output_folder() -> Path:
    folder = Path(os.environ.get("TF_FOLDER") or os.environ.get("TFLAUNCH_RUN_DIR") or "output")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_folder() -> Path:
    return Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "datasets"


@contextmanager
def taking_turns(name: str) -> Iterator[None]:
    """Among this machine's processes. The lock ends with its holder, even a killed one."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with open(cache_folder() / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder in Keras's cache. One process makes it, and it gets its name only once it is whole."""
    path = cache_folder() / name
    if not path.exists():
        with taking_turns(name):
            if not path.exists():
                make(draft := path.with_name(f"{name}.part"))
                draft.replace(path)
    return path


def download(url: str, sha256: str, instead: str) -> Path:
    def fetch(path: Path) -> None:
        print(f"Downloading {url}", flush=True)
        digest = hashlib.sha256()
        try:
            with urllib.request.urlopen(url, timeout=30) as response, open(path, "wb") as file:
                while chunk := response.read(2**16):
                    digest.update(chunk)
                    file.write(chunk)
            if digest.hexdigest() != sha256:
                raise OSError("what arrived is incomplete or another file")
        except (OSError, http.client.HTTPException) as error:
            path.unlink(missing_ok=True)
            reason = getattr(error, "reason", error)
            raise ValueError(f"cannot download {url} ({reason}). Pass --data with {instead}.") from None

    return cached(url.rpartition("/")[2], fetch)


def images_in(folder: Path) -> list[Path]:
    """At any depth, without hidden files such as the `._` ones that macOS leaves."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts))


def class_folders(folder: Path, names: list[str] | None = None) -> tuple[list[str], list[tuple[Path, int]]]:
    """The class names, and each image with its class number. `names` are those of the training set."""
    found = {path.name: images_in(path) for path in sorted(folder.glob("[!.]*")) if path.is_dir()}
    found = {name: paths for name, paths in found.items() if paths}
    if not found:
        raise ValueError(f"{folder}: found no images. It needs one folder of images for each class.")
    names = names or list(found)
    if unknown := sorted(set(found) - set(names)):
        raise ValueError(f"{folder / unknown[0]}: the training set has no class of this name")
    return names, [(path, names.index(name)) for name, paths in found.items() for path in paths]


def open_image(path: Path) -> Any:
    """An upright RGB image of Pillow's."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: cannot read this image ({error}). Replace or remove it.") from None
