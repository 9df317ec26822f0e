"""Keras writes its files from every worker at once, which tears them or fails on HDF5's lock."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import keras
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

from tflaunch.worker.checkpoint import appended_logs, artifacts
from tflaunch.worker.core import side_effects, strategy
from tflaunch.worker.core.patching import wrap, wrap_overrides, wrap_tensorflow
from tflaunch.worker.core.runtime import run
from tflaunch.worker.identity import weights
from tflaunch.worker.loops import custom_loops, fitting
from tflaunch.worker.patches.exact.plain_variables import localize

_HOOKS = ("on_train_begin", "on_train_batch_end", "on_epoch_end", "on_train_end")


def install() -> None:
    weights.install()
    wrap(saving_lib, "save_model", partial(_save, False))
    wrap(saving_lib, "save_weights_only", partial(_save, False))
    wrap(legacy_h5_format, "save_model_to_hdf5", partial(_save, False))
    wrap(keras.Model, "export", partial(_save, True))
    wrap_tensorflow("saved_model", "save", _save_saved_model)
    # Subclasses list and delete old files, so the workers take turns.
    for cls in (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore):
        wrap_overrides(cls, dict.fromkeys(_HOOKS, _in_turn))
    wrap(keras.callbacks.TensorBoard, "_configure_embeddings", _in_turn)
    wrap(keras.callbacks.CSVLogger, "on_train_begin", _open_csv)


def _save(in_place: bool, original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    localize(getattr(model, "metrics_variables", []))
    with strategy.suspended(), run.reporter.doing("prepare"):
        if not (path := side_effects.local_path(filepath)) or not run.reporter.is_worker:
            original(model, filepath, *args, **kwargs)
            return
        in_place = in_place or kwargs.get("zipped") is False
        nested = side_effects.is_writing()
        side_effects.write_once(path, lambda target: original(model, target, *args, **kwargs), in_place=in_place)
    if not nested:
        weights.note_save()
        if fitting.active() and not in_place:
            artifacts.track(path, "model")
        artifacts.announce(path)


def _save_saved_model(original: Any, obj: Any, export_dir: Any, *args: Any, **kwargs: Any) -> None:
    if custom_loops.in_use() and not side_effects.is_writing():  # reading its variables may need every worker
        custom_loops.save_together(lambda target: original(obj, target, *args, **kwargs), export_dir)
    else:
        _save(True, original, obj, export_dir, *args, **kwargs)


def _in_turn(original: Any, *args: Any, **kwargs: Any) -> Any:
    with side_effects.one_at_a_time():
        return original(*args, **kwargs)


def _open_csv(original: Any, self: Any, logs: Any = None) -> None:
    fit, settings = fitting.active(), (self.filename, self.append)
    path = side_effects.local_path(self.filename)
    if not run.is_chief:
        self.filename = os.devnull
    elif fit and path:
        self.append_header = self.append_header or not self.append  # a resumed fit may have cleared it
        self.append = self.append or fit.saved is not None
        artifacts.track(path, "csv", fit.number)
        artifacts.announce(path)
    try:
        original(self, logs)
    finally:
        self.filename, self.append = settings
    if fit and path and self.append:
        self.append_header &= run.is_chief  # only the chief has seen whether the file has one
        self.csv_file = appended_logs.NotingFile(self.csv_file, os.path.realpath(path), fit.number)
