"""Taking over `fit`, `evaluate`, `predict` and the `*_on_batch` calls of Keras 3. Keras's own loops still run.

Only training and its validation are shared out. Every other call runs whole on the worker that makes it, so it gives
all results in order, and works when one rank alone makes it.
"""

from __future__ import annotations

import inspect
from typing import Any

import keras
from keras.src.backend.tensorflow import trainer as trainer_module

from tflaunch.worker.core import collectives, strategy
from tflaunch.worker.core.patching import call_site, wrap
from tflaunch.worker.core.runtime import run
from tflaunch.worker.identity import agreement
from tflaunch.worker.loops import custom_loops, fitting
from tflaunch.worker.loops.stepping import Stepper
from tflaunch.worker.patches import exact
from tflaunch.worker.patches.exact.plain_variables import localize
from tflaunch.worker.step import inputs, sharding
from tflaunch.worker.step.feed import Batch, Feed, Source
from tflaunch.worker.step.pipelines import Traits
from tflaunch.worker.step.step import Step

Trainer: Any = next(cls for cls in keras.Model.__mro__ if cls.__module__ == trainer_module.__name__)


def install() -> None:
    wrap(Trainer, "__init__", _init)
    Trainer.distribute_strategy = property(_distribute_strategy)
    wrap(Trainer, "fit", _fit)
    wrap(Trainer, "evaluate", _evaluate)
    wrap(Trainer, "train_on_batch", _train_on_batch)
    wrap(Trainer, "predict", _predict)
    for name in ("test_on_batch", "predict_on_batch"):
        wrap(Trainer, name, _alone)
    wrap(Trainer, "_make_function", _make_function)
    wrap(keras.Model, "_get_metrics_result_or_logs", _epoch_logs)
    wrap(trainer_module.TFEpochIterator, "__init__", _make_iterator)
    wrap(keras.callbacks.CallbackList, "on_train_begin", _begin_training)
    if run.settings.training.input == "shard":
        sharding.install()


def _init(original: Any, self: Any) -> None:
    if run.settings.training.probe and strategy.in_scope():  # `verify` says what it then compares with
        (run.paths.root / "scoped").touch()
    with strategy.suspended():
        original(self)


def _distribute_strategy(self: Any) -> Any:
    return strategy.connected() if strategy.asked_by_script() else strategy.NONE


def _arguments(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(list(bound.arguments.items())[1:])
    return {**arguments.pop("kwargs", {}), **arguments}


def _fit(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    exact.require_tested(keras.__version__)
    self._assert_compile_called("fit")
    localize(self.metrics_variables)
    with strategy.suspended():
        return fitting.Fit(self, _arguments(original, self, *args, **kwargs)).run(original)


def _evaluate(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("_use_cached_eval_dataset"):  # the validation of a fit
        return original(self, *args, **kwargs)
    arguments = _arguments(original, self, *args, **kwargs)
    arguments["x"], own = inputs.resolve(arguments["x"], may_shard=False)
    if not own or run.world == 1:
        return _alone(original, self, **arguments)
    localize(self.metrics_variables)
    collectives.meet(f"evaluate ({call_site()})")
    with (
        strategy.suspended(),
        run.reporter.doing("callback"),
        fitting.feeding(lambda iterator: Source(iterator, own=True)),
    ):
        return original(self, **arguments)


def _predict(original: Any, self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    x, own = inputs.resolve(x, may_shard=False)
    if own and run.world > 1:
        run.notice("each worker has its own data, so predict gives each the results for its own rows")
    return _alone(original, self, x, *args, **kwargs)


def _alone(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    localize(self.metrics_variables)
    with strategy.suspended(), run.reporter.doing("prepare"), fitting.feeding(None):
        return original(self, *args, **kwargs)


def _train_on_batch(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    exact.require_tested(keras.__version__)
    localize(self.metrics_variables)
    if not fitting.active():
        custom_loops.note_unsaved("train_on_batch")
    with strategy.suspended():
        return original(self, *args, **kwargs)


def _make_function(original: Any, self: Any, step_function: Any) -> Any:
    trains = step_function == self.train_step
    is_stock = all(
        getattr(getattr(self, name), "__module__", "").startswith("keras.")
        for name in ("train_step" if trains else "test_step", "compute_metrics")
    )
    stepper = Stepper(Step(self, step_function, trains=trains, is_stock=is_stock))
    alone = original(self, step_function)

    def function(iterator: Any) -> Any:
        if isinstance(iterator, Feed):
            return stepper.run_from(iterator)
        return _train_on_one(stepper, Batch.of(next(iterator))) if trains else alone(iterator)

    function.stepper = stepper  # type: ignore[attr-defined]
    return function


def _train_on_one(stepper: Stepper, batch: Batch) -> Any:
    if run.world > 1:
        collectives.meet("train_on_batch")
        agreement.compare_once("model", stepper.step.model)
        if run.settings.training.input == "own":
            batch.count_all(batch.rows)
    logs = stepper.run(batch, Traits())
    if not fitting.active():
        custom_loops.after_on_batch()
    return logs


def _make_iterator(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    with run.reporter.doing("prepare"):
        original(self, *args, **kwargs)
        fitting.attach(self)


def _begin_training(original: Any, self: Any, logs: Any = None) -> None:
    fit = fitting.active()
    if fit and fit.callbacks is None:
        fit.begin(self, lambda: original(self, logs))
    else:
        original(self, logs)


def _epoch_logs(original: Any, self: Any, logs: Any) -> Any:
    """A run resumed after an epoch's last step has taken no step of its own yet."""
    fit = fitting.active()
    return original(self, fit.logs if fit and fit.model is self and not logs and fit.saved else logs)
