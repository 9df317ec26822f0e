"""Regaining a fit's position in its data, by going through the earlier epochs again without training.

That is the only way that holds for every kind of input, and most kinds let whole epochs be passed over unread.
"""

from collections.abc import Iterator
from typing import Any

from tflaunch.worker.checkpoint.content import FitContent
from tflaunch.worker.checks import gradient_check, guard
from tflaunch.worker.core.runtime import run
from tflaunch.worker.loops.stepping import stepper_of
from tflaunch.worker.step.feed import Batch, Feed, Source
from tflaunch.worker.step.plan import Way


class Replay:
    """Passes over batches. It builds the model from the first, since variables can only be restored once they exist."""

    def __init__(self, model: Any, arguments: dict[str, Any], sources: list[Source], saved: FitContent) -> None:
        self._model, self._arguments, self._sources, self._saved = model, arguments, sources, saved
        self._training = sources[0]
        self.has_built = False

    def epochs(self) -> range:
        """The finished epochs that must be passed over. Each pass over arrays is the same, and leaves nothing behind."""
        first, epoch = self._saved.position.first_epoch, self._saved.position.epoch
        has_position = not (self._training.is_arrays and self._training.iterator.steps_per_epoch is None)
        has_position |= not isinstance(self._arguments["validation_data"], tuple | list | None)
        return range(first if has_position else max(first, epoch - 1), epoch)

    def pass_over(self, epoch: int) -> None:
        """Skip a finished epoch and its validation."""
        model, data, position = self._model, self._arguments["validation_data"], self._saved.position
        self._skip_pass(self._training, position.last_batches if epoch == position.epoch - 1 else None)
        if isinstance(data, tuple | list | None) or not model._should_eval(epoch, self._arguments["validation_freq"]):
            return  # arrays have no position
        if model._eval_epoch_iterator is None:
            model._eval_epoch_iterator = type(self._training.iterator)(
                x=data,
                distribute_strategy=model.distribute_strategy,
                steps_per_execution=model.steps_per_execution,
                steps_per_epoch=self._arguments["validation_steps"],
                shuffle=False,
            )
        model._eval_epoch_iterator.reset()
        self._skip_pass(self._sources[1])

    def skip_into(self, steps: Iterator[Any], batches: int) -> None:
        """Take the first `batches` of an epoch from Keras's iterator over it."""
        last, expected = None, self._saved.last_batch
        for _, end, feed in steps:
            try:
                last = self._skip(feed, whole_pass=False)
            except StopIteration:
                break
            if end + 1 >= batches:
                break
        found = guard.fingerprint_batch(last, self._training.traits) if last and not last.counts else None
        if found and expected and found.rest != expected.rest:
            cause = "the input does not repeat its order after a restart"
            run.notice(f"{cause}, so in this epoch some rows are seen twice or not at all")

    def _skip_pass(self, source: Source, limit: int | None = None) -> None:
        source.begin_pass()
        with source.iterator.catch_stop_iteration():
            for _, last, feed in source.iterator:
                self._skip(feed, whole_pass=source.iterator.steps_per_epoch is None)
                if limit and last + 1 >= limit:
                    break

    def _skip(self, feed: Feed, *, whole_pass: bool) -> Batch | None:
        if not self.has_built and feed.source is self._training:
            self._build(feed)
        last = None
        for number in range(self._model.steps_per_execution):
            try:
                last = feed.skip(whole_pass=whole_pass)
            except StopIteration:
                if number == 0:
                    raise
        run.progress.tick()
        return last

    def _build(self, feed: Feed) -> None:
        model, stepper = self._model, stepper_of(self._model)
        if batch := feed.peek() or (feed.filler() if feed.source.own else None):
            self.has_built = True
            step = stepper.step
            is_own = feed.source.own and step.plan.way == Way.ROWS
            batch = Batch(batch.leaves, batch.structure, counts=[1] * run.world if is_own else None)
            if not model.run_eagerly:
                (step.prepare if step.count else step.prepare_whole)(batch, stepper.specs(feed))
                return
            gradient_check.build(step, batch, rewind=not feed.source.traits.runs_python)
            if model.optimizer and not model.optimizer.built and self._saved.variables["optimizer"]:
                model.optimizer.build(model.trainable_variables)
