"""SQLite, h5py, NumPy and Keras's downloads, inside the view."""

import os
import sys
from functools import partial
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tflaunch.worker.files import view_os
from tflaunch.worker.files.view import view

_UPDATE = os.O_RDWR | os.O_CREAT
_H5_MODES = {"r+": os.O_RDWR, "a": _UPDATE, "w": _UPDATE | os.O_TRUNC, "w-": _UPDATE | os.O_EXCL}


def connect(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    text = os.fsdecode(database)
    is_uri = text.startswith("file:") and (kwargs.get("uri") or any(args[6:7]))
    path, query = (unquote(urlsplit(text).path), urlsplit(text).query) if is_uri else (text, "")
    mode = parse_qs(query).get("mode", ["rwc"])[0]
    if path in ("", ":memory:") or mode == "memory":
        return original(database, *args, **kwargs)
    try:
        with view().changing():
            location = _database(path, {"ro": os.O_RDONLY, "rw": os.O_RDWR}.get(mode, _UPDATE))
    except OSError:
        raise sys.modules["sqlite3"].OperationalError("unable to open database file") from None
    return original(f"file:{quote(os.fsencode(location))}?{query}" if is_uri else location, *args, **kwargs)


def _database(path: str, flags: int) -> str:
    place = view().find(path)
    if place.mode and not place.is_own:
        with view_os.open_file(open, place.path, "rb") as file:
            has_log = file.read(19)[18:] == b"\2"  # then even a reader makes files beside it
        if not (flags or has_log):
            return place.at
        for suffix in ("-wal", "-journal"):
            if (beside := view().find(place.path + suffix)).mode:
                view().own_file(beside)
                view().hide(beside)
        return view().own_file(place)
    with view_os.opening(path, flags) as location:
        return location


def open_h5(original: Any, self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    if not isinstance(name, str | bytes | os.PathLike) or "://" in os.fsdecode(name):
        original(self, name, mode, *args, **kwargs)
        return
    with view_os.naming(name), view_os.opening(name, _H5_MODES.get("w-" if mode == "x" else mode, 0)) as location:
        original(self, location, mode, *args, **kwargs)


def is_h5(original: Any, name: bytes) -> bool:
    return original(os.fsencode(view().find(name).at))


def numpy_opener(original: Any, self: Any, suffix: str | None) -> Any:
    opener = original(self, suffix)
    return opener if suffix else partial(view_os.open_file, opener)


def download(original: Any, url: str, filename: str, *args: Any, **kwargs: Any) -> Any:
    """A new file in Keras's own cache stays, so that the next trial finds it."""
    result = original(url, filename, *args, **kwargs)
    cache = os.path.realpath(os.path.expanduser(sys.modules["keras.src.backend.config"].keras_home()))
    with view().changing():
        place = view().find(filename)
        if place.path.startswith(f"{cache}/") and place.is_own:
            view().keep(place)
    return result
