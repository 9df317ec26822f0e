"""Having Keras write each of its files once, and keeping those of a fit with its checkpoints."""

import os
from typing import Any

from tflaunch.worker.checkpoint import appended_logs
from tflaunch.worker.checkpoint.artifacts import artifacts
from tflaunch.worker.core import strategy
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import localize
from tflaunch.worker.files import changes, names
from tflaunch.worker.files.board import inside
from tflaunch.worker.identity import weights
from tflaunch.worker.loops import custom_loops, fitting


def save(in_place: bool, original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    localize(getattr(model, "metrics_variables", []))
    in_place, path = in_place or kwargs.get("zipped") is False, names.local_path(filepath)
    with strategy.suspended(), run.progress.doing("prepare"):
        changes.save(filepath, lambda target: original(model, target, *args, **kwargs), in_place=in_place)
    if path and run.reporter.is_worker and not inside.get():
        weights.note_save()
        if fitting.active() and not in_place:
            artifacts().track(path, "model")
        artifacts().announce(path)


def save_saved_model(original: Any, obj: Any, export_dir: Any, *args: Any, **kwargs: Any) -> None:
    if custom_loops.in_use() and not inside.get():  # reading its variables may need every worker
        custom_loops.save_together(lambda target: original(obj, target, *args, **kwargs), export_dir)
    else:
        save(True, original, obj, export_dir, *args, **kwargs)


def open_csv(original: Any, self: Any, logs: Any = None) -> None:
    fit, settings = fitting.active(), (self.filename, self.append)
    path = names.local_path(self.filename)
    changes.pause_at(self.filename)
    if not run.is_chief:
        self.filename = os.devnull
    elif fit and path:
        self.append_header = self.append_header or not self.append  # a resumed fit may have cleared it
        self.append = self.append or fit.saved is not None
        artifacts().track(path, "csv", fit.number)
        artifacts().announce(path)
    try:
        with inside.set(True):
            original(self, logs)
    finally:
        self.filename, self.append = settings
    changes.pause_at(self.filename)
    if fit and path and self.append:
        self.append_header &= run.is_chief  # only the chief has seen whether the file has one
        self.csv_file = appended_logs.NotingFile(self.csv_file, os.path.realpath(path), fit.number)
