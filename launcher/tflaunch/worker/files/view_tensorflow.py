"""TensorFlow's own access to files, inside the view: `tf.io.gfile`, and the ops that take a path."""

import errno
import fnmatch
import os
import posix
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tflaunch.worker.files import view_os
from tflaunch.worker.files.view import error, view

_ERRORS = {errno.ENOENT: "NotFound", errno.EEXIST: "AlreadyExists", errno.EACCES: "PermissionDenied"}
_REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def _local(path: Any) -> str | None:
    text = os.fsdecode(path).removeprefix("file://")
    return None if "://" in text or not text else text


@contextmanager
def _errors_of_tensorflow(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        kind = getattr(
            sys.modules["tensorflow"].errors, _ERRORS.get(failure.errno or 0, "FailedPrecondition") + "Error"
        )
        raise kind(None, None, f"{path}; {failure.strerror}") from None


def gfile(action: Callable[..., Any], original: Any, path: Any, *args: Any) -> Any:
    """For a function beneath `tf.io.gfile`. The action gets the original and a local path."""
    if not (local := _local(path)):
        return original(path, *args)
    with _errors_of_tensorflow(local):
        return action(original, local, *args)


def to_read(path: str) -> str:
    try:
        return view().find(path).at
    except OSError:
        return view().spare() + os.path.join("/", path)


def to_write(path: str, flags: int = _REPLACE) -> str:
    with view_os.opening(path, flags) as location:
        return location


def read(original: Any, path: str, *args: Any) -> Any:
    return original(to_read(path), *args)


def write(original: Any, path: str, mode: Any) -> Any:
    return original(to_write(path, _REPLACE & ~os.O_TRUNC if "a" in os.fsdecode(mode) else _REPLACE), mode)


def write_records(original: Any, self: Any, path: Any, options: Any = None) -> None:
    gfile(lambda call, local: call(to_write(local)), lambda location: original(self, location, options), path)


def children(_: Any, path: str) -> list[str]:
    return list(view().children(view().find(path)))


def make_folder(_: Any, path: str) -> None:
    with suppress(FileExistsError):
        view_os.make(posix.mkdir, path)


def make_folders(_: Any, path: str) -> None:
    if (parent := os.path.dirname(path.rstrip("/"))) and not _exists(parent):
        make_folders(_, parent)
    make_folder(_, path)
    if not view().find(path).is_folder:
        raise error(errno.ENOTDIR)


def remove(_: Any, path: str) -> None:
    view_os.remove(posix.unlink, path)


def remove_tree(_: Any, path: str) -> None:
    if not (place := view().find(path, follow=False)).is_folder:
        remove(_, path)
        return
    for child in view().children(place).values():
        remove_tree(_, child.path)
    view_os.remove_folder(posix.rmdir, place.path)


def _exists(path: str) -> bool:
    return view_os.access(posix.access, path, os.F_OK)


def _refuse_existing(target: str, overwrite: bool) -> None:
    if not overwrite and _exists(target):
        raise error(errno.EEXIST)


def copy(original: Any, source: Any, target: Any, overwrite: bool) -> None:
    def to(_: Any, local: str) -> None:
        _refuse_existing(local, overwrite)
        original(source, to_write(local), True)

    source = gfile(lambda _, local: view().find(local).existing().at, lambda remote: remote, source)
    gfile(to, lambda remote: original(source, remote, overwrite), target)


def rename(original: Any, source: str, target: Any, overwrite: bool) -> None:
    if not (local := _local(target)):
        raise error(errno.EXDEV)
    _refuse_existing(local, overwrite)
    view_os.rename(posix.rename, source, local)


def matching(_: Any, pattern: str) -> list[str]:
    """By TensorFlow's rules, which differ from those of `glob`."""
    found = ["/" if pattern.startswith("/") else "." if re.match(r"[^/]*[*?[\\]", pattern) else ""]
    for part in filter(None, pattern.split("/")):
        folders, found = found, []
        wanted = re.sub(r"\\(.)|\[\^", lambda match: f"[{match[1]}]" if match[1] else "[!", part)
        for folder in folders:
            with suppress(OSError):
                names = fnmatch.filter(children(_, folder or "."), wanted) if re.search(r"[*?[]", wanted) else [part]
                found += [os.path.join(folder, name) for name in names]
    return sorted(filter(_exists, found))


def match_op(original: Any, pattern: Any, name: Any = None) -> Any:
    tf = sys.modules["tensorflow"]
    if (patterns := tf.get_static_value(tf.reshape(pattern, [-1]))) is None or not all(map(_local, patterns)):
        return original(pattern, name=name)
    found = sorted(os.fsencode(path) for one in patterns for path in matching(None, _local(one) or ""))
    return tf.constant(found, tf.string)


def to_file(path: str) -> str:
    """For an op that makes the folders on the way too."""
    make_folders(None, os.path.dirname(path) or ".")
    return to_write(path)


def to_prefix(path: str) -> str:
    """For an op that reads or writes a checkpoint or a cache, whose files' names start with the path."""
    folder, prefix = os.path.split(path)
    with view().changing():
        if not _exists(folder or "."):
            return os.path.join(to_prefix(folder), prefix)
        view().own_folder(place := view().find(folder or "."))
        for name, child in view().children(place).items():
            if child.is_folder or not name.startswith((f"{prefix}.", f"{prefix}_")):
                continue
            if not name.endswith(".index"):
                view().borrow(child)
            elif _exists(child.path):  # it is small, and the only one that is overwritten in place
                index = view().find(child.path)
                view().own_file(replace(child, at=index.at, mode=index.mode))
        return os.path.join(place.own, prefix)


def to_folder(path: str) -> str:
    """For an op that reads or adds to a whole folder."""
    with view().changing():
        if not _exists(path):
            return to_prefix(path.rstrip("/"))
        view().borrow(place := view().find(path))
        return place.own


def read_checkpoint(original: Any, self: Any, prefix: Any) -> None:
    gfile(lambda call, local: call(os.fsencode(to_prefix(local))), lambda location: original(self, location), prefix)


def op(translate: Callable[[str], str], names: tuple[str, ...], original: Any, *args: Any, **kwargs: Any) -> Any:
    """For an op whose first arguments, which have these names, are tensors of paths."""
    leading = [_translated(translate, paths) for paths in args[: len(names)]]
    kwargs.update({name: _translated(translate, kwargs[name]) for name in names if name in kwargs})
    return original(*leading, *args[len(names) :], **kwargs)


def cache(original: Any, input_dataset: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    return original(input_dataset, _translated(to_prefix, filename), *args, **kwargs)


def save_dataset(original: Any, input_dataset: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(input_dataset, _translated(to_folder, path), *args, **kwargs)


def _translated(translate: Callable[[str], str], paths: Any) -> Any:
    tf, numpy = sys.modules["tensorflow"], sys.modules["numpy"]

    def each(values: Any) -> Any:
        values = numpy.asarray(values, object)
        flat = [os.fsencode(gfile(lambda _, local: translate(local), lambda same: same, one)) for one in values.flat]
        return numpy.array(flat, object).reshape(values.shape)

    paths = tf.convert_to_tensor(paths, tf.string)
    if not tf.is_symbolic_tensor(paths):
        return tf.constant(each(paths.numpy()), tf.string)
    is_exported = sys.modules["tensorflow.python.saved_model.save_context"].in_save_context()
    if is_exported or (paths.shape.rank == 0 and tf.get_static_value(paths) == b""):  # the latter: a cache in memory
        return paths
    if translate is to_read:
        return _own_first(paths) if paths.shape.rank == 0 else paths
    return tf.ensure_shape(tf.numpy_function(each, [paths], tf.string), paths.shape)


def _own_first(path: Any) -> Any:
    """The trial's own file, if it has one. Without Python, which would change how the worker feeds a pipeline."""
    tf, here = sys.modules["tensorflow"], view().find(".")
    whole = tf.where(tf.strings.regex_full_match(path, "/.*|.*://.*"), path, tf.strings.join([here.path, path], "/"))
    if here.is_own:  # `..` would lead through the private tree
        for _ in range(here.path.count("/")):
            whole = tf.strings.regex_replace(whole, r"/[^/]+/(\./)*\.\./", "/", replace_global=False)
        path = whole
    own = tf.strings.regex_replace(tf.strings.join([view().tree, whole]), r"[*?[\\]", r"\\\0")
    return tf.concat([tf.raw_ops.MatchingFiles(pattern=own), [path]], 0)[0]
