"""One call of Keras 3's `fit`: keeping the workers together, and checkpointing at the points where that is exact."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from tflaunch.worker.checkpoint import artifacts, clock_paths, saver, snapshot
from tflaunch.worker.checkpoint.catalog import Saved, catalog
from tflaunch.worker.checks import guard
from tflaunch.worker.core import collectives
from tflaunch.worker.core.patching import call_site
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.values import numbers
from tflaunch.worker.identity import agreement, call
from tflaunch.worker.identity.weights import Trail
from tflaunch.worker.loops.resume import FitState
from tflaunch.worker.loops.stepping import Stepper, model_state
from tflaunch.worker.step import inputs
from tflaunch.worker.step.feed import Source

INPUT_BOUND = 0.3  # of the training time
INPUT_BOUND_AFTER = 5.0  # seconds of waiting
_HOOKS = ("on_epoch_begin", "on_train_batch_end", "on_test_begin", "on_test_batch_end", "on_epoch_end", "on_train_end")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")

_fits: list[Fit] = []
_thread = threading.local()


def active() -> Fit | None:
    return _fits[-1] if _fits else None


@contextmanager
def feeding(make_source: Callable[[Any], object] | None) -> Iterator[None]:
    """Decide what becomes of the epoch iterators that Keras makes meanwhile. None leaves them as they are."""
    outer, _thread.make_source = getattr(_thread, "make_source", None), make_source
    try:
        yield
    finally:
        _thread.make_source = outer


def attach(iterator: Any) -> None:
    if make_source := getattr(_thread, "make_source", None):
        make_source(iterator)


class Fit:
    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.model, self.arguments = model, arguments
        self.number = -1  # stays so for a fit inside another's callback, which gets no checkpoints of its own
        self.saved: Saved | None = None
        self.callbacks: Any = None
        self.logs: Any = {}
        self.thread = threading.get_ident()
        self.sources: list[Source] = []  # for training, then for validation
        self._own: list[bool] = []
        self._trail: Trail | None = None
        self._has_batch_hooks = self._saves_first_step = False
        self._began_at = 0.0

    def run(self, original: Any) -> Any:
        if _fits and _fits[-1].thread != self.thread:
            run.refuse("two threads call fit at once, and workers could not keep them in step. Fit one model at a time")
        with run.reporter.doing("prepare"):
            self._prepare()
            unsaved, initial_epoch = run.reporter.has_unsaved_steps, self.model._initial_epoch
            _fits.append(self)
            try:
                with feeding(lambda iterator: self.sources.append(Source(iterator, own=self._own[bool(self.sources)]))):
                    history = original(self.model, **self.arguments)
            finally:
                _fits.pop()
                if self._trail:
                    self._trail.close()
                run.reporter.has_unsaved_steps = unsaved
                saver.saver().wait()
                if self.saved:
                    self.model._initial_epoch = initial_epoch
                for name in _HOOKS:
                    vars(self.callbacks or self).pop(name, None)
            artifacts.hand_out()
            return history

    def _subject(self) -> call.Subject:
        """The call as the script made it. A shard is known by the whole that it was taken from."""
        x, own = inputs.resolve(self.arguments["x"], may_shard=False)
        validation, _ = inputs.resolve(self.arguments["validation_data"], may_shard=False)
        given = {**self.arguments, "x": x, "validation_data": validation}
        return call.Subject("fit", {"model": self.model}, given, own_data=own)

    def _prepare(self) -> None:
        arguments, subject = self.arguments, self._subject()
        data = guard.fingerprint_data(arguments["x"], arguments["y"], arguments["sample_weight"])
        arguments["x"], own = inputs.resolve(arguments["x"], may_shard=True)
        arguments["validation_data"], own_validation = inputs.resolve(arguments["validation_data"], may_shard=True)
        self._own = [own, own_validation]
        self._data_fingerprints = collectives.meet(f"fit ({call_site()})", None if own else data)
        if run.world > 1 and not run.settings.training.guard:
            run.notice("--no-guard: nothing checks that the workers have the same data, settings and weights")
        if _fits:
            agreement.compare(subject, call.settings(subject), {"epochs": arguments["epochs"]})
            return
        self.first_random = snapshot.random_state()
        claim = catalog().claim(subject, self._data_fingerprints[run.rank])
        self.number, self.call, self.saved, self._trail = claim.number, claim.call, claim.saved, claim.trail
        # The checkpoint knows better than the script's own resume logic.
        arguments.update({key: self.call[key] for key in ("initial_epoch", "epochs")})
        if self.saved and "first_random" in self.saved.content and (run.is_chief or not self._own[0]):
            # Work that the script has skipped drew nothing, and Keras is about to draw the order of the rows.
            self.first_random = self.saved.get("first_random")
            snapshot.set_random_state(self.first_random)
        self._saves_first_step = claim.saves_first_step
        callbacks = keras.tree.flatten(getattr(arguments["callbacks"], "callbacks", arguments["callbacks"]) or [])
        self.paths = clock_paths.settle(self.number, callbacks, self.saved.content["paths"] if self.saved else None)
        logs = [log.filename for log in callbacks if isinstance(log, keras.callbacks.CSVLogger) and log.append]
        artifacts.begin_fit(self.number, self.saved, logs)

    @property
    def stepper(self) -> Stepper:
        function = self.model.train_function
        if not hasattr(function, "stepper"):
            run.refuse("the model has its own train_function, which cannot be shared out. Override train_step instead")
        return function.stepper

    # Keras's callback list calls these. Each runs the script's callbacks through `theirs`.

    def begin(self, callbacks: Any, theirs: Callable[[], None]) -> None:
        self.callbacks, source = callbacks, self.sources[0]
        if source.is_arrays or source.traits.races:  # other datasets are compared batch by batch
            guard.compare_data(self._data_fingerprints)
        if source.traits.races:
            run.notice(
                "random or Python steps run in parallel in the input, so values differ between runs. Each row is still "
                "used once, but the result, also after a recovery, is only statistically equal to that of one process"
            )
        # Keras runs some hooks in a pool of threads, which would race with a checkpoint.
        callbacks._async_train = callbacks._async_test = False
        for name in _HOOKS:
            setattr(callbacks, name, partial(getattr(self, "_" + name), getattr(callbacks, name)))
        own_hooks = any(_is_users(getattr(callback, name)) for callback in callbacks.callbacks for name in _BATCH_HOOKS)
        self.stepper.needs_aligning = True
        self.state = FitState(self)
        with run.reporter.doing("callback"):
            theirs()
        self._has_batch_hooks = any(collectives.share(own_hooks))
        saver.saver().begin(self.number, lambda packer: {"variables": packer.variables(model_state(self.model))})
        self.state.begin()
        self._began_at = time.monotonic()

    def _on_epoch_begin(self, theirs: Any, epoch: int, logs: Any = None) -> None:
        source, epochs = self.sources[0], self.arguments["epochs"]
        run.reporter.enter("callback")
        theirs(epoch, logs)
        self.state.begin_epoch(epoch)
        per_epoch = source.iterator.steps_per_epoch or source.length
        left = per_epoch and per_epoch * (epochs - epoch) - self.state.batches
        run.reporter.plan = {"epoch": epoch + 1, "epochs": epochs, "total_steps": left and run.reporter.step + left}
        run.reporter.has_unsaved_steps = True
        run.reporter.enter("train")

    def _on_train_batch_end(self, theirs: Any, batch: int, logs: Any = None) -> None:
        self.logs, self.state.batches = logs, batch + 1
        if self._has_batch_hooks:
            self._note_weights()
        theirs(batch, logs)
        if self._has_batch_hooks and run.world > 1:
            began = time.monotonic()
            self._agree("the end of a batch")
            self.stepper.waited_since = time.monotonic() - began
        self.state.cut_short = bool(self.model.stop_training)
        self._checkpoint(self.stepper.votes, epoch_end=False)

    def _on_test_begin(self, theirs: Any, logs: Any = None) -> None:
        run.reporter.enter("callback")
        self.state.begin_validation()
        theirs(logs)

    def _on_test_batch_end(self, theirs: Any, batch: int, logs: Any = None) -> None:
        theirs(batch, logs)
        stepper = getattr(self.model.test_function, "stepper", None)
        if stepper and any(stepper.votes):
            self._checkpoint(stepper.votes, epoch_end=False)

    def _on_epoch_end(self, theirs: Any, epoch: int, logs: Any = None) -> None:
        run.reporter.enter("callback")
        self._note_weights()
        theirs(epoch, logs)
        votes = self._agree(f"the end of epoch {epoch + 1}")
        self.state.end_epoch(logs)
        if run.is_chief:
            run.reporter.logs = None
            run.reporter.send("epoch", fit=self.number, epoch=epoch + 1, step=run.reporter.step, metrics=numbers(logs))
            self._note_slow_input()
        self._checkpoint(votes, epoch_end=True)

    def _on_train_end(self, theirs: Any, logs: Any = None) -> None:
        run.reporter.enter("prepare")
        if not self.state.was_finished:
            guard.compare_weights(model_state(self.model)["weights"])
            self._note_weights()
            if self._can_save():
                # Waited for: the script may act on the result, and must not then be taken back to before it.
                saver.saver().save(self.number, self.state.capture, end=True, wait=True)
        collectives.meet("the end of fit")
        run.reporter.has_unsaved_steps = len(_fits) > 1
        run.reporter.enter("script")  # a final export may take any time
        theirs(logs=logs or self.state.epoch_logs)

    def _note_weights(self) -> None:
        if self._trail:
            self._trail.note()

    def _agree(self, occasion: str) -> list[int]:
        """A callback may stop training on one worker alone, by the clock for example."""
        answers = collectives.meet(occasion, [bool(self.model.stop_training), saver.stop_vote()])
        if any(stop for stop, _ in answers) and not self.model.stop_training:
            self.model.stop_training = True
        return [vote for _, vote in answers]

    def _checkpoint(self, votes: list[int], *, epoch_end: bool) -> None:
        if self.model.stop_training or self.number < 0:
            return  # the end of the fit follows
        is_first, self._saves_first_step = self._saves_first_step, False
        if (is_first or any(votes) or saver.saver().is_due(epoch_end=epoch_end)) and self._can_save():
            saver.saver().save(self.number, self.state.capture, wait=is_first)
        if any(votes):
            saver.leave(votes)

    def _can_save(self) -> bool:
        return saver.is_sound(self.logs) and self.number >= 0

    def _note_slow_input(self) -> None:
        source, spent = self.sources[0], time.monotonic() - self._began_at
        if source.seconds_waited > max(INPUT_BOUND_AFTER, INPUT_BOUND * spent):
            fix = "Try prefetch, cache or num_parallel_calls"
            if not source.own and run.world > 1:
                fix = "Every worker reads all of it: with --input shard each reads only its part of a tf.data pipeline"
            run.notice(f"input is the bottleneck: training waits for it more than {INPUT_BOUND:.0%} of the time. {fix}")


def _is_users(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("keras.")
