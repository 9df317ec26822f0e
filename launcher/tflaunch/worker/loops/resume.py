"""All that a `fit` needs to go on as if nothing had happened, and the way back to it.

The position in the data is regained by going through the earlier epochs again without training. That is the only way
that holds for every kind of input, and most kinds let whole epochs be passed over without reading them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator

from tflaunch.worker.checkpoint import artifacts, saver, snapshot
from tflaunch.worker.checkpoint.callback_state import CallbackState
from tflaunch.worker.checkpoint.catalog import Saved, catalog
from tflaunch.worker.checks import gradient_check, guard
from tflaunch.worker.core.runtime import run
from tflaunch.worker.loops.stepping import model_state, optimizers
from tflaunch.worker.step.cut import DrawPlan
from tflaunch.worker.step.feed import Batch, Feed, Source

if TYPE_CHECKING:
    from tflaunch.worker.loops.fitting import Fit

_OPTIONAL = ("metrics", "callbacks' variables")


class FitState:
    def __init__(self, fit: Fit) -> None:
        self.fit, self.model, self.source = fit, fit.model, fit.sources[0]
        self.first_epoch = self.epoch = fit.arguments["initial_epoch"]
        self.batches = 0  # of `epoch`
        self.cut_short = False  # whether training was stopped in mid-epoch
        self.last_batches = 0
        self.epoch_logs: Any = None
        self.was_finished = False
        self._rates = [_rate(optimizer) for optimizer in optimizers(self.model)]
        self._training_metrics: list[Any] | None = None  # validation reuses the metrics' variables
        self._resume_within: Saved | None = None
        self._built = False
        self._first_stepper = fit.stepper
        # Python inputs share the global generators with callbacks, which a replay does not run.
        self._marks: dict[int, Any] = {}

    # Following the fit

    def begin(self) -> None:
        self._callbacks = CallbackState(self.fit.callbacks.callbacks)
        if self.fit.saved:
            self._resume(self.fit.saved)
        else:
            self.first_epoch = self.epoch = self.model._initial_epoch or self.epoch

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if self.source.own:
            self.source.iterator._num_batches = None  # shards may differ in length from epoch to epoch
        if saved := self._resume_within:
            self._resume_within = None
            iterator, stock = self.source.iterator, self.source.iterator._enumerate_iterator

            def from_checkpoint() -> Iterator[Any]:
                del iterator._enumerate_iterator
                return self._after_skipping(stock(), saved)

            iterator._enumerate_iterator = from_checkpoint
        else:
            self._begin_pass()

    def begin_validation(self) -> None:
        metrics = snapshot.distinct({"metrics": self.model.metrics_variables})["metrics"] if run.is_chief else []
        self._training_metrics = [snapshot.backing(variable).read_value() for variable in metrics]

    def end_epoch(self, logs: Any) -> None:
        self.epoch, self.last_batches, self.batches = self.epoch + 1, self.batches, 0
        self.epoch_logs, self._training_metrics = logs, None

    def _begin_pass(self) -> None:
        if self._tracks_generators():
            if self.epoch in self._marks:
                snapshot.set_random_state(self._marks[self.epoch])
            else:
                self._marks[self.epoch] = snapshot.random_state()

    def _tracks_generators(self) -> bool:
        return self.source.is_python and self._may_set_generators()

    def _may_set_generators(self) -> bool:
        """Not while the input's threads draw from them, and not with the chief's where each worker has its own."""
        return not any(source.traits.runs_python or (source.own and not run.is_chief) for source in self.fit.sources)

    # Saving

    def _groups(self) -> dict[str, list[Any]]:
        state = model_state(self.model)
        generator = global_state.get_global_attribute("global_seed_generator")
        return snapshot.distinct(
            {
                "global seed": [generator.state] if generator else [],
                **state,
                "metrics": self.model.metrics_variables,
                "step's variables": self.fit.stepper.step.captured,
                "callbacks' variables": self._callbacks.variables(),
            }
        )

    def capture(self, packer: snapshot.Packer) -> dict[str, Any]:
        stepper = self.fit.stepper
        if stepper.step.draws_statefully:
            run.notice(
                "the model draws from tf.random's stateful ops, whose state a checkpoint cannot hold. After a recovery "
                "the result is only statistically equal. keras.random with a SeedGenerator resumes exactly"
            )
        # A callback that unfreezes layers makes a new train function. A resume does not run that callback again.
        remade = stepper is not self._first_stepper or bool(self.fit.saved and self.fit.saved.content["trainable"])
        if remade:
            run.notice(
                "a callback has made a new train function. A recovery restores which layers are trainable, "
                "and no other change to the model's code or its loss"
            )
        variables = packer.variables(self._groups())
        for (_, index), value in zip(variables["metrics"], self._training_metrics or [], strict=False):
            packer.arrays[index] = value
        return {
            "call": self.fit.call,
            "paths": self.fit.paths,
            "rows": artifacts.appended_rows(),
            "world": run.world,
            "position": [
                int(self.first_epoch),
                int(self.epoch),
                self.batches,
                self.last_batches if self.cut_short else None,
            ],
            "stopped": bool(self.model.stop_training),
            "last_batch": stepper.last_fingerprint,
            "length": self.source.length and int(self.source.length),
            "step": [stepper.step.count, list(stepper.step.signatures), asdict(stepper.step.plan)],
            "rates": self._rates,
            "trainable": [layer.trainable for layer in self.model._flatten_layers()] if remade else [],
            "variables": variables,
            "callbacks": self._callbacks.pack(packer),
            "first_random": packer.value(self.fit.first_random),
            "random": packer.value(snapshot.random_state()),
            "marks": packer.value(self._marks),
            "logs": _pack_logs(packer, self.fit.logs),
            "epoch_logs": _pack_logs(packer, self.epoch_logs),
        }

    # Resuming

    def _resume(self, saved: Saved) -> None:
        content, step, epochs = saved.content, self.fit.stepper.step, self.fit.arguments["epochs"]
        self.first_epoch, epoch, batches, last_batches = content["position"]
        step.count, step.signatures, step.plan = content["step"][0], content["step"][1], DrawPlan(**content["step"][2])
        if saved.edited or content["world"] == 1 < run.world:
            step.count = 0  # so that the gradient check runs
        self._marks, self.fit.logs, self.epoch_logs = saved.get("marks"), saved.get("logs"), saved.get("epoch_logs")
        self.was_finished = saved.position.end and (content["stopped"] or epoch >= epochs)
        batches = self._convert_position(saved, batches)
        if content["trainable"] and self.model.optimizer and not self.model.optimizer.built and self.model.built:
            self._build_optimizer_as_saved(content)
        for layer, trainable in zip(self.model._flatten_layers(), content["trainable"], strict=False):
            layer.trainable = trainable
        # Each pass over arrays is the same, and leaves nothing behind.
        has_position = not (self.source.is_arrays and self.source.iterator.steps_per_epoch is None)
        has_position |= not isinstance(self.fit.arguments["validation_data"], tuple | list | None)
        for replayed in range(self.first_epoch if has_position else max(self.first_epoch, epoch - 1), epoch):
            self.epoch = replayed
            self._begin_pass()
            self._replay(self.source, last_batches if self.epoch == epoch - 1 else None)
            self._replay_validation()
        self.epoch, self.batches, self.cut_short, self.last_batches = epoch, batches, bool(last_batches), last_batches
        if self._built:
            self._restore(saved)
        if batches and epoch < epochs:
            self._resume_within = saved
        elif not self._built and saved.position.step > run.reporter.step:
            run.refuse(
                f"the checkpoint is from epoch {epoch + 1}, beyond what this fit trains. Use `tflaunch restart --fresh`"
            )
        if self.was_finished:
            self.model.stop_training = content["stopped"]
        else:
            catalog().discard_later()
        self.model._initial_epoch = max(epoch, epochs) if self.was_finished else epoch
        run.reporter.step = saved.position.step
        saver.saver().resumed(saved.position.step)
        if run.is_chief:
            run.reporter.send("resumed", step=saved.position.step, finished=self.was_finished)
            if self.was_finished:
                run.reporter.logs = self.epoch_logs

    def _build_optimizer_as_saved(self, content: dict[str, Any]) -> None:
        """Where layers were frozen later, the optimizer still has their slots."""
        if sum(content["trainable"]) < sum(layer.trainable for layer in self.model._flatten_layers()):
            self.model.optimizer.build(self.model.trainable_variables)

    def _convert_position(self, saved: Saved, batches: int) -> int:
        """A batch size that follows the worker count changes what a batch number means."""
        length, new_length = saved.content["length"], self.source.length
        if batches and length and new_length and length != new_length:
            run.notice(
                f"an epoch now has {new_length:,} batches instead of {length:,}, so training goes on at the same "
                "fraction of the epoch. Up to a batch of rows is seen twice, and the result is not that of one size"
            )
            return max(1, batches * new_length // length)
        if self.source.own and batches and saved.content["world"] != run.world:
            run.notice(
                "the workers' parts of the data have changed, so in this epoch some rows are seen twice or not at all"
            )
        return batches

    def _build(self, feed: Feed) -> None:
        """Variables can only be restored once they exist."""
        step = self.fit.stepper.step
        batch = feed.peek() or (feed.filler() if feed.source.own else None)
        if batch:
            self._built = True
            batch = Batch(batch.leaves, batch.structure, counts=[1] * run.world if feed.source.own else None)
            if self.model.run_eagerly:
                gradient_check.build(step, batch, rewind=not self.source.traits.runs_python)
                saved = self.fit.saved.content["variables"] if self.fit.saved else {}
                if self.model.optimizer and not self.model.optimizer.built and saved["optimizer"]:
                    self.model.optimizer.build(self.model.trainable_variables)
            else:
                step.prepare(batch, self.fit.stepper.specs(feed))

    def _skip(self, feed: Feed, *, whole_pass: bool) -> Batch | None:
        if not self._built and feed.source is self.source:
            self._build(feed)
        last = None
        for number in range(self.model.steps_per_execution):
            try:
                last = feed.skip(whole_pass=whole_pass)
            except StopIteration:
                if number == 0:
                    raise
        run.reporter.tick()
        return last

    def _replay(self, source: Source, limit: int | None = None) -> None:
        iterator = source.iterator
        if source.own:
            iterator._num_batches = None
        with iterator.catch_stop_iteration():
            for _, last, feed in iterator:
                self._skip(feed, whole_pass=iterator.steps_per_epoch is None)
                if limit and last + 1 >= limit:
                    break

    def _replay_validation(self) -> None:
        arguments, model = self.fit.arguments, self.model
        data = arguments["validation_data"]
        if (
            data is None
            or isinstance(data, tuple | list)
            or not model._should_eval(self.epoch, arguments["validation_freq"])
        ):
            return  # arrays have no position
        if model._eval_epoch_iterator is None:
            model._eval_epoch_iterator = type(self.source.iterator)(
                x=data,
                distribute_strategy=model.distribute_strategy,
                steps_per_execution=model.steps_per_execution,
                steps_per_epoch=arguments["validation_steps"],
                shuffle=False,
            )
        model._eval_epoch_iterator.reset()
        self._replay(self.fit.sources[1])

    def _after_skipping(self, steps: Iterator[Any], saved: Saved) -> Iterator[Any]:
        """The rest of the epoch. Its `on_epoch_begin` has run again, so the state is restored after it."""
        last, feed = None, None
        with run.reporter.doing("prepare"):
            self._begin_pass()
            for _, end, feed in steps:
                try:
                    last = self._skip(feed, whole_pass=False)
                except StopIteration:
                    break
                if end + 1 >= self.batches:
                    break
            self._restore(saved)
        expected = saved.content["last_batch"]
        if (
            last
            and expected
            and not last.counts
            and guard.fingerprint_batch(last, self.source.traits)[1] != expected[1]
        ):
            run.notice(
                "the input does not repeat its order after a restart, so in this epoch some rows are seen twice or not at all"
            )
        yield from steps

    def _restore(self, saved: Saved) -> None:
        content = saved.content
        if content["variables"]["global seed"]:
            seed_generator.global_seed_generator()
        groups = self._groups()
        if not content["variables"]["global seed"]:
            del groups["global seed"]
        snapshot.assign(content["variables"], groups, saved.arrays, _OPTIONAL)
        self._callbacks.restore(content["callbacks"], saved.arrays)
        if self._may_set_generators():
            snapshot.set_random_state(saved.get("random"))
        for optimizer, then, now in zip(optimizers(self.model), content["rates"], self._rates, strict=False):
            if saved.edited and None not in (then, now) and then != now:
                run.notice(f"the script's learning rate is now {now:g}, so that replaces the checkpoint's", "info")
                optimizer.learning_rate = now


def _rate(optimizer: Any) -> float | None:
    rate = optimizer.learning_rate if not hasattr(optimizer, "optimizers") else None
    return float(rate) if isinstance(rate, keras.Variable) else None


def _pack_logs(packer: snapshot.Packer, logs: Any) -> Any:
    try:
        return packer.value(logs)
    except snapshot.NotPlain:
        return packer.value({key: float(value) for key, value in logs.items() if getattr(value, "shape", ()) == ()})
