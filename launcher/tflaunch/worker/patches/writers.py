"""Having Keras write each of its files once, and keeping those of a fit with its checkpoints."""

import os
from typing import Any

from tflaunch.worker.checkpoint import appended_logs
from tflaunch.worker.checkpoint.artifacts import artifacts
from tflaunch.worker.core import side_effects, strategy
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.variables import localize
from tflaunch.worker.identity import weights
from tflaunch.worker.loops import custom_loops, fitting


def save(in_place: bool, original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    localize(getattr(model, "metrics_variables", []))
    with strategy.suspended(), run.progress.doing("prepare"):
        if not (path := side_effects.local_path(filepath)) or not run.reporter.is_worker:
            original(model, filepath, *args, **kwargs)
            return
        in_place = in_place or kwargs.get("zipped") is False
        nested = side_effects.is_writing()
        side_effects.write_once(path, lambda target: original(model, target, *args, **kwargs), in_place=in_place)
    if not nested:
        weights.note_save()
        if fitting.active() and not in_place:
            artifacts().track(path, "model")
        artifacts().announce(path)


def save_saved_model(original: Any, obj: Any, export_dir: Any, *args: Any, **kwargs: Any) -> None:
    if custom_loops.in_use() and not side_effects.is_writing():  # reading its variables may need every worker
        custom_loops.save_together(lambda target: original(obj, target, *args, **kwargs), export_dir)
    else:
        save(True, original, obj, export_dir, *args, **kwargs)


def in_turn(original: Any, *args: Any, **kwargs: Any) -> Any:
    with side_effects.one_at_a_time():
        return original(*args, **kwargs)


def open_csv(original: Any, self: Any, logs: Any = None) -> None:
    fit, settings = fitting.active(), (self.filename, self.append)
    path = side_effects.local_path(self.filename)
    if not run.is_chief:
        self.filename = os.devnull
    elif fit and path:
        self.append_header = self.append_header or not self.append  # a resumed fit may have cleared it
        self.append = self.append or fit.saved is not None
        artifacts().track(path, "csv", fit.number)
        artifacts().announce(path)
    try:
        original(self, logs)
    finally:
        self.filename, self.append = settings
    if fit and path and self.append:
        self.append_header &= run.is_chief  # only the chief has seen whether the file has one
        self.csv_file = appended_logs.NotingFile(self.csv_file, os.path.realpath(path), fit.number)
