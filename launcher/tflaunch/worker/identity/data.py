"""Describing the data of a call without taking a batch from it: its arrays, its pipeline, and the files they name."""

import functools
import glob
import itertools
import os
import re
import stat
import tempfile
import types
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.ops import script_ops

from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import as_array
from tflaunch.worker.identity.description import READ_BYTES, Description, digest, read_globals

READ_FILES = 2000  # beyond these, or READ_BYTES, files are known by their size and time
MAX_LISTED = 200_000  # files of one folder or pattern
_TRIED = 64  # strings of an array. If none names a file, it holds text.
_SEEDS = ("_seed", "_seed2", "seed", "seed2")
_NOT_DATA = {"_variant_tensor_attr", "_graph_attr", "_options_attr", "_name", "_func", "_filename"}
_OUTPUT = re.compile(
    r"(?i)(^|[_\[])(logs?|logdir|save|checkpoints?|ckpt|export|results?|cache|out(put)?_?(dir|folder|path)|out(put)?$)(\b|_)"
)
_TEMPORARY = r"(?<=/)tmp[a-z0-9_]{8}\b"  # the name that `tempfile` draws, in whichever folder
_ITERABLE = {"__getitem__", "__iter__"}
_OPENS = {"ReadFile", "MatchingFiles", "PyFunc", "PyFuncStateless", "EagerPyFunc"}


class Data(Description):
    def __init__(self, given: Any, own: list[Any]) -> None:
        super().__init__(own)
        self.seeds: list[int] = []
        self._names: dict[str, None] = {}  # of what may be a file, a folder or a pattern
        self._has_arrays = self._opens = False
        self.add("data", given)
        files = list(_files(list(self._names), with_folders=self._opens))
        self.is_unseen = self._opens and not (files or self._has_arrays)
        self.digest = digest([list(self.settings.values()), list(self.extras.values()), list(_stamps(files))])

    def describe(self, key: str, value: Any, extra: bool) -> str | None:
        # An input that is handed all of the script's options also holds the places that the run writes to.
        is_output = isinstance(value, str | os.PathLike) and _OUTPUT.search(key.rpartition(".")[2])
        return None if is_output else super().describe(key, value, extra)

    def text(self, value: str, extra: bool) -> str | None:
        self._names[value] = None
        return _moving_folders().sub(".", value)

    def constants(self, key: str, texts: list[str]) -> None:
        self._opens = True
        self._names.update(dict.fromkeys(texts))

    def array(self, value: Any) -> str:
        if isinstance(value, np.memmap) and value.filename:
            self._names[os.fspath(value.filename)] = None
        if getattr(value, "dtype", None) is tf.variant or getattr(value, "dtype", None) is tf.resource:
            return "a handle"
        array = as_array(value)
        if array.dtype.kind in "OSU":
            texts = [os.fsdecode(item) for item in array.flat if isinstance(item, str | bytes)]
            tried = texts[: _TRIED // 2] + texts[:: len(texts) // _TRIED * 2 + 1]
            if len(texts) <= _TRIED or any(len(text) < 4096 and os.path.isfile(text) for text in tried):
                return digest([[self.text(text, False) for text in texts], array.shape, *self._others(array)])
        self._has_arrays |= array.size > 4  # fewer are a shape or a mean
        return super().array(value)

    def _others(self, array: Any) -> list[str]:
        rest = [item for item in array.flat if not isinstance(item, str | bytes)]
        return [super().array(np.fromiter(rest, object))] if rest else []

    def instance(self, key: str, value: Any, extra: bool) -> str:
        members: dict[str, Any] = {}
        if isinstance(value, StructuredFunctionWrapper):
            return self._graph(key, value.function.graph)
        if isinstance(value, tf.data.Dataset):
            members = {name: member for name, member in vars(value).items() if name not in _NOT_DATA}
            self.seeds += [int(members.pop(name)) for name in _SEEDS if members.get(name) is not None]
        elif isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            members = {"parts": tf.nest.flatten(value, expand_composites=True)}
        elif hasattr(value, "tocsr"):
            matrix = value.tocsr()
            members = {name: getattr(matrix, name) for name in ("data", "indices", "indptr")}
        elif isinstance(value, types.GeneratorType) and (frame := value.gi_frame):
            scope = read_globals(value.gi_code, frame.f_globals)
            self.constants(key, [text for text in value.gi_code.co_consts if isinstance(text, str)])
            members = {"code": value.gi_code.co_code.hex(), **scope, **frame.f_locals}
        elif type(value).__module__.startswith("h5py") and hasattr(value, "file"):
            members = {"file": value.file.filename, "name": value.name}
        elif _ITERABLE & {*dir(type(value))} and hasattr(value, "__dict__") and not tf.is_tensor(value):
            self._opens = True  # a PyDataset or its like, whose class may be a library's
            members = {name: member for name, member in vars(value).items() if not name.startswith("_")}
        elif hasattr(type(value), "__next__"):  # what it will yield can be seen only where it can be pickled
            self._opens = True
            with suppress(TypeError):
                members = {"state": value.__reduce__()[1:]}
        elif type(value).__module__.startswith("tensorflow"):  # the holders of a generator and of a py_function
            members = {name: getattr(value, name) for name in ("_generator", "_func") if hasattr(value, name)}
        for name, member in members.items():
            self.add_named(f"{key}.{name}", name, member)
        return super().instance(key, value, extra)

    def _graph(self, key: str, graph: Any) -> str:
        """A digest of a traced function, which holds all the values that it read. Its names give only an order."""
        definition = graph.as_graph_def()
        made = sorted(definition.library.function, key=lambda one: one.signature.name.rpartition("_")[2].zfill(12))
        bodies = [definition.node, *(function.node_def for function in made)]
        for number, tensor in enumerate(graph.external_captures):
            self.add(f"{key}[{number}]", tensor)
        for number, variable in enumerate(graph.variables):
            if variable.dtype.is_floating:  # the others are the states of generators
                self.add(f"{key}.variables[{number}]", variable)
        return digest([[self._node(key, node) for node in body] for body in bodies])

    def _node(self, key: str, node: Any) -> list[Any]:
        self._opens |= node.op in _OPENS
        described: list[Any] = [node.op]
        for name, attribute in sorted(node.attr.items()):
            kind = attribute.WhichOneof("value")
            if name == "token":
                self.add(f"{key}.python[{len(self.settings)}]", script_ops._py_funcs._funcs.get(attribute.s.decode()))
            elif name in _SEEDS:
                self.seeds.append(attribute.i)
            elif kind == "tensor" and attribute.tensor.dtype != tf.variant.as_datatype_enum:
                described.append(self.array(tf.make_ndarray(attribute.tensor)))
            elif kind in ("i", "f", "b", "s", "type") and not name.startswith(("_", "shared_name", "metadata")):
                described.append(repr(getattr(attribute, kind)) if name != "config_proto" else "")
        return described


@functools.cache
def _moving_folders() -> re.Pattern[str]:
    """Matches the project and the run, which each host keeps elsewhere, and each attempt's temporary names."""
    ours = map(re.escape, sorted((run.settings.run_dir, str(run.project)), key=len, reverse=True))
    return re.compile(f"^({'|'.join(ours)}|{re.escape(tempfile.gettempdir())}/[^/]+)|{_TEMPORARY}")


def _files(names: list[str], *, with_folders: bool) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        with suppress(OSError, ValueError):
            for path in itertools.islice(_named_by(name, with_folders), MAX_LISTED):
                with suppress(OSError):
                    if stat.S_ISREG((found := os.stat(path)).st_mode):
                        yield path, found


def _named_by(name: str, with_folders: bool) -> Iterator[str]:
    """The files that a name may mean, as a folder or a pattern too. Not the script's folders, which hold output."""
    if not with_folders or len(name) > 4096 or os.path.isfile(name):
        yield name
        return
    folder = Path(os.path.realpath(name.partition("*")[0].rpartition("/")[0] if "*" in name else name))
    is_ours = any(Path(os.path.realpath(ours)).is_relative_to(folder) for ours in (".", run.project, run.paths.root))
    if "*" in name:
        if not is_ours or ("**" not in name and os.path.splitext(name)[1].strip(".*")):
            yield from sorted(glob.glob(name, recursive=True))
    elif not is_ours and len(folder.parts) > 2:
        for root, folders, files in os.walk(name):
            folders.sort()
            yield from (os.path.join(root, file) for file in sorted(files))


def _stamps(files: list[tuple[str, os.stat_result]]) -> Iterator[list[int]]:
    """Each file's size and content, which is the same on every host. Beyond a limit its time, which is quick."""
    room = READ_BYTES
    for number, (path, found) in enumerate(files):
        run.progress.tick()
        if number < READ_FILES and found.st_size <= room:
            room -= found.st_size
            yield [found.st_size, _content(path, found.st_ino, found.st_size, found.st_ctime_ns)]
        else:
            yield [found.st_size, found.st_mtime_ns]


@functools.lru_cache(maxsize=4 * READ_FILES)
def _content(path: str, *version: int) -> int:
    total = 0
    with suppress(OSError), open(path, "rb") as file:
        for block in iter(lambda: file.read(2**22), b""):
            total = zlib.crc32(block, total)
    return total
