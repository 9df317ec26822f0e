"""The worker's side of `tflaunch verify`: record each step, keep the user's files safe, and end the script early."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

from tflaunch.worker.checkpoint import snapshot
from tflaunch.worker.checks.rehearsal import rehearse
from tflaunch.worker.core import collectives, side_effects, strategy
from tflaunch.worker.core.patching import wrap, wrap_tensorflow
from tflaunch.worker.core.runtime import run
from tflaunch.worker.step.cut import Cut, Rehearsal
from tflaunch.worker.step.feed import Batch
from tflaunch.worker.step.step import Step

SAMPLE = 2**16  # values of each variable


def install() -> None:
    wrap(Step, "run", _run_step)
    wrap(
        strategy.Strategy,
        "run",
        lambda *_, **__: run.refuse("verify compares Keras 3's own training, not a custom loop or tf-keras"),
    )
    wrap(side_effects, "write_once", _write)
    wrap_tensorflow("summary", "create_file_writer", lambda *_, **__: tf.summary.create_noop_writer())
    wrap(
        keras.callbacks.CSVLogger,
        "__init__",
        lambda original, self, filename, *a, **k: original(self, os.devnull, *a, **k),
    )
    wrap(
        keras.callbacks.BackupAndRestore,
        "__init__",
        lambda original, self, backup_dir, *a, **k: original(self, _stand_in(backup_dir), *a, **k),
    )
    wrap(saving_lib, "load_model", partial(_load, 0))
    wrap(legacy_h5_format, "load_model_from_hdf5", partial(_load, 0))
    wrap(saving_lib, "load_weights_only", partial(_load, 1))


def _stand_in(path: Any) -> str:
    folder, name = os.path.split(os.path.realpath(path))
    scratch = run.paths.root / "files" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    scratch.mkdir(parents=True, exist_ok=True)
    return str(scratch / name)


def _write(original: Any, path: str, *args: Any, **kwargs: Any) -> None:
    is_new_array = path.endswith((".npy", ".npz")) and not os.path.exists(path)  # a cache, to be read back
    original(path if is_new_array or side_effects.is_writing() else _stand_in(path), *args, **kwargs)


def _load(position: int, original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > position and (path := side_effects.local_path(args[position])) and os.path.exists(_stand_in(path)):
        args = (*args[:position], _stand_in(path), *args[position + 1 :])
    return original(*args, **kwargs)


def _sample(value: Any) -> Any:
    flat = np.asarray(value).reshape(-1)
    return flat[:: (flat.size // SAMPLE) | 1].astype(np.float64)


def _record(name: str, arrays: list[tuple[str, Any]], **facts: Any) -> None:
    if run.is_chief:
        with open(run.paths.root / f"{name}.npz", "wb") as file:
            np.savez(file, *(_sample(value) for _, value in arrays), names=[name for name, _ in arrays], **facts)


def _run_step(original: Any, step: Step, batch: Batch, *args: Any) -> Any:
    if not step.trains:
        return original(step, batch, *args)
    steps, nudge = run.settings.training.probe or (0, 0)
    number = run.reporter.step + 1
    if nudge:  # as another order of summation would
        generator = np.random.default_rng([number, nudge])
        for variable in map(snapshot.backing, step.model.trainable_variables):
            variable.assign(
                variable * tf.cast(1 + nudge * 2**-23 * generator.choice([-1, 1], variable.shape), variable.dtype)
            )
    if number == 1 and not batch.counts:
        cut = Cut.evenly(batch.rows, step.plan) if run.world > 1 else None
        with suppress(Exception):  # a step that cannot run eagerly is judged by its weights alone
            _record("gradients", list(rehearse(step, batch, cut, Rehearsal(), rewind=False).gradients.values()))
    result = original(step, batch, *args)
    weights = [(snapshot.name_of(variable), variable) for variable in snapshot.distinct({"": step.model.weights})[""]]
    _record(f"step-{number}", weights, rows=sum(batch.counts or [batch.rows]))
    if number >= steps:
        collectives.meet("the last step to verify")
        run.reporter.finish()
        os._exit(0)
    return result
