"""The libraries that open files without Python's `open`: SQLite, HDF5, NumPy's maps and TensorFlow."""

import os
import sys
import weakref
from typing import Any
from urllib.parse import quote, unquote

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import handles, lockstep, names
from tflaunch.worker.files.call import Call
from tflaunch.worker.files.handles import Handle

GUARD = 'if os.environ.get("TFLAUNCH_RANK", "0") == "0":'

_HDF5_KINDS = {"w": "create", "w-": "create", "x": "create", "a": "update", "r+": "update"}
_closers = per_run(dict[int, Any])  # by the id of an open file


def _follow(file: Any, handle: Handle) -> None:
    """Tell the handle when the file is closed, or else when it is gone."""
    key, handle.file = id(file), None

    def closed() -> None:
        _closers().pop(key, None)
        handle.closed()

    _closers()[key] = weakref.finalize(file, closed)
    _closers()[key].atexit = False


def close(original: Any, self: Any, *args: Any) -> Any:
    try:
        return original(self, *args)
    finally:
        _closers().get(id(self), lambda: None)()


def _construct(kind: str | None, call: Call, parameter: str) -> None:
    if not kind or not (change := lockstep.begin(kind, call.get(parameter))):
        call()
        return
    _follow(call.args[0], Handle(change, lambda own: call(**{parameter: own}) if own else call()))


def open_hdf5(original: Any, /, *args: Any, **kwargs: Any) -> None:
    call = Call("self name mode driver", original, args, kwargs)
    _construct(None if call.get("driver") else _HDF5_KINDS.get(call.get("mode")), call, "name")


def map_array(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For `numpy.memmap`, which writes on long after it has closed its file."""
    call = Call("cls filename dtype mode", original, args, kwargs)
    kind = {"w+": "create", "write": "create", "r+": "update", "readwrite": "update"}.get(call.get("mode", "r+"))
    if not kind or not (path := names.local_path(call.get("filename"))) or not (change := lockstep.begin(kind, path)):
        return call()
    if kind == "update" and handles.is_large(path):
        return call()
    handle = Handle(change, lambda own: call(filename=own) if own else call())
    array, handle.file.filename = handle.file, path
    _follow(array._mmap, handle)
    return array


def open_records(original: Any, /, *args: Any, **kwargs: Any) -> None:
    _construct("create", Call("self path", original, args, kwargs), "path")


def open_gfile(original: Any, path: bytes, mode: bytes) -> Any:
    if not (change := lockstep.begin("append" if b"a" in mode else "create", path)):
        return original(path, mode)
    handle = Handle(change, lambda own: original(os.fsencode(own) if own else path, mode))
    return _Writable(handle)


class _Writable:
    """TensorFlow's own class takes no attributes, so nothing could see its end."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._file = handle, handle.file
        self.append, self.flush, self.tell = self._file.append, self._file.flush, self._file.tell

    def close(self) -> None:
        file, self._file = self._file, None
        try:
            if file:
                file.close()
        finally:
            self._handle.closed()

    __del__ = close


def write_checkpoint(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the saver of `tf.train.Checkpoint`, which gives back the prefix that it has written."""
    call, tensorflow = Call("self file_prefix checkpoint_number", original, args, kwargs), sys.modules["tensorflow"]
    if not tensorflow.executing_eagerly() or not names.local_path(given := call.get("file_prefix")):
        return call()
    prefix, written = handles.beside(given, lambda prefix: (prefix, call(file_prefix=prefix)))
    number = "" if call.get("checkpoint_number") is None else f"-{call.get('checkpoint_number')}"
    return written if prefix is given else tensorflow.constant(os.fsdecode(given) + number)


def save_dataset(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every worker must go through the data, or its next pass would be shuffled in another way."""
    call = Call("self path", original, args, kwargs)
    return handles.beside(call.get("path"), lambda path: call(path=path))


def connect(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For SQLite. Each other worker gets a copy of the database, or reads the real one if that is large."""
    signature = "database timeout detect_types isolation_level check_same_thread factory cached_statements uri"
    call, sqlite = Call(signature, original, args, kwargs), sys.modules["sqlite3"]
    name, options = os.fsdecode(call.get("database", "")), ""
    if call.get("uri") and name.startswith("file:"):
        name, _, options = unquote(name.removeprefix("file:").removeprefix("//")).partition("?")
    factory: Any = call.get("factory", sqlite.Connection)
    is_kept = name != ":memory:" and not {"mode=ro", "mode=memory", "immutable=1"} & set(options.split("&"))
    if not (is_kept and hasattr(factory, "close") and (change := lockstep.begin("update", name))):
        return call()
    path = change.paths[-1]
    if handles.is_large(path):
        lockstep.once(change, lambda: None)
        return call() if change.is_mine else _read_only(call, path)
    call.set("factory", type(factory.__name__, (factory,), {"close": lambda self: close(factory.close, self)}))
    handle = Handle(change, lambda own: call(database=own) if own else call())
    connection = handle.file
    _follow(connection, handle)
    return connection


def _read_only(call: Call, path: str) -> Any:
    sqlite, connection = sys.modules["sqlite3"], call(database=f"file:{quote(path)}?mode=ro", uri=True)

    def authorize(action: int, table: str | None, column: str | None, database: str | None, trigger: Any) -> int:
        is_write = action in (sqlite.SQLITE_INSERT, sqlite.SQLITE_UPDATE, sqlite.SQLITE_DELETE)
        if is_write and database == "main" and table != "sqlite_master":
            run.refuse(f"every worker writes to {path}, which is too large to give each a copy. Write under `{GUARD}`")
        return int(sqlite.SQLITE_OK)

    connection.set_authorizer(authorize)
    return connection
