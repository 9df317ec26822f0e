"""What happens around each step: the guard, the gradient check, the vote on stopping, and the report of progress."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from tflaunch.worker import exact, saver, snapshot
from tflaunch.worker.exact import gradient_check, guard
from tflaunch.worker.exact.feed import Batch, Feed
from tflaunch.worker.exact.pipelines import Traits
from tflaunch.worker.exact.step import Step
from tflaunch.worker.runtime import run


def optimizers(model: Any) -> list[Any]:
    """A custom step may use several, as a GAN does."""
    return [value for _, value in sorted(vars(model).items()) if isinstance(value, keras.optimizers.Optimizer)]


def model_state(model: Any) -> dict[str, list[Any]]:
    held = [variable for optimizer in optimizers(model) for variable in optimizer.variables]
    return snapshot.distinct({"weights": model.variables, "optimizer": held})


class Stepper:
    """One per compiled `train_step` or `test_step`."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.needs_aligning = True
        self.votes = [0]
        self.waited_since = 0.0  # for peers, since the last step
        self.last_fingerprint: list[int] | None = None

    def specs(self, feed: Feed) -> Any:
        """The dataset's shapes, where Keras would trace on those and not on each batch's. Per-output losses show it."""
        on_dataset = self.step.model.steps_per_execution > 1 or exact.release(keras.__version__) < (3, 16)
        return tf.nest.flatten(feed.source.dataset.element_spec) if on_dataset and not feed.source.own else None

    def run_from(self, feed: Feed) -> Any:
        """One execution: `steps_per_execution` steps, or as many as are left."""
        logs, specs = None, self.specs(feed)
        for number in range(self.step.model.steps_per_execution):
            try:
                # Filling a shuffle buffer can take long.
                with run.reporter.doing("prepare") if feed.taken == 0 else nullcontext():
                    batch = feed.take()
            except StopIteration:
                if number == 0:
                    raise
                break
            logs = self.run(batch, feed.source.traits, feed, specs)
        return logs

    def run(self, batch: Batch, traits: Traits, feed: Feed | None = None, specs: Any = None) -> Any:
        step, checks = self.step, self.step.trains and run.world > 1
        due = checks and (self.needs_aligning or step.count in gradient_check.AT_STEPS)
        prepares = due or step.count == 0 or not step.is_traced(batch)
        with run.reporter.doing("prepare") if prepares else nullcontext():
            if due:
                self._check(batch, rewind=not traits.runs_python)
            if not step.model.run_eagerly:
                step.prepare(batch, specs)  # before the input moves on: building draws seeds
            guarded = run.settings.training.guard and not batch.counts
            self.last_fingerprint = guard.fingerprint_batch(batch, traits) if guarded else None
            if feed:
                feed.read_during_step()
            logs, ballots = step.run(batch, [*(self.last_fingerprint or (0, 0)), saver.stop_vote()], specs)
            if feed:
                feed.settle()
        guard.compare_batches(ballots)
        self.votes = [ballot[2] for ballot in ballots]
        if not step.trains:
            run.reporter.tick()
            return logs
        if prepares or not feed:
            run.reporter.stepped(logs)
        else:
            waited = step.waited and step.waited + self.waited_since
            run.reporter.stepped(logs, sum(batch.counts) if batch.counts else batch.rows, waited)
        if checks and (step.count == 1 or step.count % guard.WEIGHTS_EVERY == 0):
            with run.reporter.doing("prepare"):
                guard.compare_weights(model_state(step.model)["weights"])
        return logs

    def _check(self, batch: Batch, *, rewind: bool) -> None:
        model, wanted = self.step.model, gradient_check.is_wanted()
        if self.needs_aligning:
            self.needs_aligning = False
            _refuse_stateful_layers(model)
            if self.step.count == 0 and not all(layer.built for layer in model._flatten_layers()):
                gradient_check.build(self.step, batch, rewind=rewind) if wanted else self.step.prepare(batch)
            guard.align([variable for group in model_state(model).values() for variable in group])
        if wanted and self.step.count in gradient_check.AT_STEPS:
            gradient_check.check(self.step, batch, rewind=rewind)


def _refuse_stateful_layers(model: Any) -> None:
    for layer in model._flatten_layers():
        if getattr(layer, "stateful", False):
            run.refuse(
                f"{layer.name} keeps a state for each row of the batch, so the batch cannot be cut. Use --workers 1"
            )
