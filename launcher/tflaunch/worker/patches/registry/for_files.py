"""The functions that change files, by package. Each call happens once for the workers that share a disk."""

import logging
import sys
from functools import partial
from typing import Any

from tflaunch.worker.files import caches, call, changes, libraries, looks, opening, stamps
from tflaunch.worker.patches.registry.patch import Patch

_GFILE = "tensorflow.python.lib.io._pywrap_file_io"  # all of `tf.io.gfile` ends here
_ITERATOR = "tensorflow.python.data.ops.iterator_ops:OwnedIterator"
_SHAPES = {"make": changes.make, "remove": changes.remove, "move": changes.move, "write": changes.write}

_opened = partial(Patch, why="every worker would write the file")


def _once(kind: str, target: str, signature: str) -> Patch:
    return Patch(target, partial(_SHAPES[kind], signature), why=f"every worker would {kind} it, each at its own time")


def _unpacks(target: str, signature: str) -> Patch:
    return Patch(target, partial(changes.extract, signature), why="it is one change, however many files it has")


def _filter(original: Any, self: logging.Logger, record: logging.LogRecord) -> Any:
    is_strategys = record.levelno <= logging.INFO and "/python/distribute/" in record.pathname
    return None if is_strategys and record.name == "tensorflow" else original(self, record)


_PYTHON = [
    _opened("builtins:open", opening.open_file),
    _opened("io:open", opening.open_file),
    _opened("os:open", opening.open_descriptor),
    _opened("os:close", opening.close_descriptor),
    _once("make", "os:mkdir", "path"),
    _once("make", "os:makedirs", "name"),
    _once("make", "pathlib:Path.mkdir", "self"),
    _once("make", "os:symlink,link", "src dst"),
    _once("make", "shutil:copytree", "src dst"),
    _once("remove", "os:remove,unlink,rmdir", "path"),
    _once("remove", "shutil:rmtree", "path"),
    _once("move", "os:rename,replace", "src dst"),
    _once("move", "shutil:move", "src dst"),
    _once("write", "os:truncate", "path"),
    _once("write", "pathlib:Path.touch", "self"),
    _once("write", "shutil:copyfile,copy,copy2", "src dst"),
    _once("write", "shutil:make_archive", "base_name"),
    Patch("os:stat", looks.stat, why="an open file is further on for one worker, and a free name must be found again"),
    Patch("time:strftime", stamps.format_time, why="each worker and attempt would name a folder of its own"),
]
if sys.version_info < (3, 11):
    _PYTHON += [
        Patch(f"pathlib:_NormalAccessor.{name}", partial(call.by_name, name), how="set", why="it has kept the original")
        for name in ("open", "stat", "unlink", "rmdir", "rename", "replace", "symlink", "link")
    ]

PATCHES: dict[str, list[Patch]] = {
    "python": _PYTHON,
    "bz2": [_opened("bz2:_builtin_open", opening.open_file)],
    "logging.handlers": [
        Patch(f"logging.handlers:{kind}FileHandler.doRollover", opening.roll_over, why="each log fills at its own pace")
        for kind in ("Rotating", "TimedRotating")
    ],
    "tarfile": [
        _opened("tarfile:bltn_open", opening.open_file),
        _unpacks("tarfile:TarFile.extractall", "self path"),
        _unpacks("tarfile:TarFile.extract", "self member path"),
    ],
    "zipfile": [
        _unpacks("zipfile:ZipFile.extractall", "self path"),
        _unpacks("zipfile:ZipFile.extract", "self member path"),
    ],
    "urllib.request": [_once("write", "urllib.request:urlretrieve", "url filename")],
    "sqlite3": [_opened(f"{module}:connect", libraries.connect) for module in ("sqlite3", "sqlite3.dbapi2")],
    "h5py": [_opened("h5py:File.__init__", libraries.open_hdf5), _opened("h5py:File.close", libraries.close)],
    "numpy": [
        _opened("numpy:save,savez,savez_compressed", partial(changes.save_array, "file")),
        _opened("numpy:savetxt", partial(changes.save_array, "fname")),
        _opened("numpy:memmap.__new__", libraries.map_array),
    ],
    "pandas": [
        _once("write", "pandas:DataFrame.to_parquet,to_feather,to_orc", "self path"),
        _once("write", "pandas.core.generic:NDFrame.to_hdf", "self path_or_buf"),
    ],
    "tensorflow": [
        _once("make", f"{_GFILE}:CreateDir,RecursivelyCreateDir", "path"),
        _once("remove", f"{_GFILE}:DeleteFile,DeleteRecursively", "path"),
        _once("move", f"{_GFILE}:RenameFile", "src dst"),
        _once("write", f"{_GFILE}:CopyFile", "src dst"),
        _once("write", "tensorflow:io.write_file", "filename"),
        _opened("tensorflow:data.Dataset.save", libraries.save_dataset),
        _opened(f"{_GFILE}:WritableFile", libraries.open_gfile),
        _opened("tensorflow:io.TFRecordWriter.__init__", libraries.open_records),
        _opened("tensorflow:io.TFRecordWriter.close,__exit__", libraries.close),
        _opened("tensorflow.python.checkpoint.checkpoint:TrackableSaver.save", libraries.write_checkpoint),
        Patch("tensorflow:data.Dataset.cache", caches.cache, why="its lock file lets one worker in, and only once"),
        Patch(f"{_ITERATOR}.__next__", caches.next_element, why="one worker's cache is whole before another's"),
        Patch("logging:Logger.handle", _filter, why="the strategy's own lines would land in the script's log"),
    ],
    "keras": [_once("write", "keras.src.utils.file_utils:urlretrieve", "url filename")],  # for `get_file`
}
