"""One TensorBoard log for the run: only the chief writes events, and its files go with the checkpoints."""

import glob
import os
import weakref
from contextlib import suppress
from typing import Any

import tensorflow as tf

from tflaunch.worker.checkpoint.artifacts import artifacts
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import changes, names

_writers: weakref.WeakSet[Any] = weakref.WeakSet()


def create_writer(original: Any, logdir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if run.is_verifying:
        return tf.summary.create_noop_writer()
    if folder := names.local_path(logdir):
        changes.make("path", tf.io.gfile.makedirs, folder)  # as the writer would, but for all workers at one moment
    if not run.is_chief:
        return tf.summary.create_noop_writer()
    if not folder:
        return original(logdir, *args, **kwargs)
    pattern = os.path.join(glob.escape(folder), f"events.out.tfevents.*.{os.getpid()}.*")
    before = set(glob.glob(pattern))
    writer = original(logdir, *args, **kwargs)
    _writers.add(writer)
    artifacts().flushers.add(_flush)
    artifacts().announce(os.path.dirname(folder) if os.path.basename(folder) in ("train", "validation") else folder)
    for path in set(glob.glob(pattern)) - before:
        artifacts().track(path, "events")
    return writer


def _flush() -> None:
    for writer in list(_writers):
        with suppress(tf.errors.OpError):
            writer.flush()
