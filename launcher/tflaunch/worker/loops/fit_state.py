"""All that a `fit` needs to go on as if nothing had happened: following it, capturing it, and going back to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator

from tflaunch.worker.checkpoint import conversion
from tflaunch.worker.checkpoint.artifacts import artifacts
from tflaunch.worker.checkpoint.blueprints import Blueprints
from tflaunch.worker.checkpoint.callback_state import CallbackState
from tflaunch.worker.checkpoint.catalog import Claim, catalog
from tflaunch.worker.checkpoint.content import OF_REPORTS, DataPosition, FitContent, Saved
from tflaunch.worker.checkpoint.restoring import assign
from tflaunch.worker.checkpoint.saver import saver
from tflaunch.worker.core.generators import random_state, set_random_state
from tflaunch.worker.core.packing import NotPlain, Packer
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.upstream import overwrite
from tflaunch.worker.core.variables import backing, distinct
from tflaunch.worker.loops.replay import Replay
from tflaunch.worker.loops.stepping import model_state, optimizers, stepper_of
from tflaunch.worker.step.feed import Source


@dataclass(frozen=True)
class Origin:
    """What is settled about a fit with checkpoints before Keras begins it."""

    claim: Claim[FitContent]
    first_random: dict[str, Any]  # the state of the global generators
    paths: list[str]  # of Keras's writers


class FitState:
    def __init__(self, model: Any, arguments: dict[str, Any], sources: list[Source]) -> None:
        self._model, self._arguments, self._sources, self._source = model, arguments, sources, sources[0]
        self._first_epoch = self._epoch = arguments["initial_epoch"]
        self.batches = 0  # of this epoch
        self.logs: Any = {}
        self.epoch_logs: Any = None
        self.was_finished = False  # by an earlier attempt
        self._cut_short = False  # whether training was stopped in mid-epoch
        self._last_batches: int | None = 0
        self._rates = [_rate(optimizer) for optimizer in optimizers(model)]
        self._training_metrics: list[Any] = []  # validation reuses the metrics' variables
        self._resume_within: tuple[Saved[FitContent], Replay] | None = None
        self._first_stepper, self._blueprints = stepper_of(model), Blueprints()
        # Python inputs share the global generators with callbacks, which a replay does not run.
        self._marks: dict[int, Any] = {}

    # Following the fit

    def begin(self, callbacks: list[Any], saved: Saved[FitContent] | None) -> None:
        self._callbacks = CallbackState(callbacks)
        if saved:
            with run.progress.spending("restore"):
                self._resume(saved)
        else:
            self._first_epoch = self._epoch = self._model._initial_epoch or self._epoch

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._source.begin_pass()
        if within := self._resume_within:
            self._resume_within = None
            iterator, stock = self._source.iterator, self._source.iterator._enumerate_iterator

            def from_checkpoint() -> Iterator[Any]:
                del iterator._enumerate_iterator
                return self._rest_of_epoch(stock(), *within)

            iterator._enumerate_iterator = from_checkpoint
        else:
            self._mark_generators(epoch)

    def end_batch(self, batch: int, logs: Any) -> None:
        self.logs, self.batches, self._cut_short = logs, batch + 1, bool(self._model.stop_training)

    def begin_validation(self) -> None:
        metrics = distinct({"metrics": self._model.metrics_variables})["metrics"] if run.is_chief else []
        self._training_metrics = [backing(variable).read_value() for variable in metrics]

    def end_epoch(self, logs: Any) -> None:
        self._epoch, self._last_batches, self.batches = self._epoch + 1, self.batches, 0
        self.epoch_logs, self._training_metrics = logs, []

    def _mark_generators(self, epoch: int) -> None:
        """Note their state at the start of a pass, or give them the state that was noted."""
        if self._source.is_python and self._may_set_generators():
            if epoch in self._marks:
                set_random_state(self._marks[epoch])
            else:
                self._marks[epoch] = random_state()

    def _may_set_generators(self) -> bool:
        """False while the input's threads draw from them, and where a worker has its own and not the chief's."""
        return not any(source.traits.runs_python or (source.own and not run.is_chief) for source in self._sources)

    # Saving

    def _groups(self) -> dict[str, list[Any]]:
        generator = global_state.get_global_attribute("global_seed_generator")
        groups = {"global seed": [generator.state] if generator else [], **model_state(self._model)}
        groups |= {"metrics": self._model.metrics_variables, "step's variables": stepper_of(self._model).step.captured}
        return distinct({**groups, "callbacks' variables": self._callbacks.variables()})

    def capture(self, origin: Origin, packer: Packer) -> FitContent:
        stepper, saved = stepper_of(self._model), origin.claim.saved
        if stepper.step.draws_statefully:
            run.notice(
                "the model uses stateful ops of tf.random whose state a checkpoint cannot hold: a shuffle, a choice, or "
                "a draw in a nested function, branch or loop. After a recovery the result is only "
                "statistically equal. keras.random with a SeedGenerator resumes exactly"
            )
        # A callback that unfreezes layers makes a new train function. A resume does not run that callback again.
        remade = stepper is not self._first_stepper or bool(saved and saved.content.trainable)
        if remade:
            run.notice(
                "a callback has made a new train function. A recovery restores which layers are trainable, "
                "and no other change to the model's code or its loss"
            )
        variables = packer.variables(groups := self._groups())
        for (_, index), value in zip(variables["metrics"], self._training_metrics, strict=False):
            packer.arrays[index] = value
        last_batches = self._last_batches if self._cut_short else None
        return FitContent(
            call=origin.claim.call,
            paths=origin.paths,
            rows=artifacts().appended_rows(),
            world=run.world,
            position=DataPosition(int(self._first_epoch), int(self._epoch), self.batches, last_batches),
            stopped=bool(self._model.stop_training),
            last_batch=stepper.last_fingerprint,
            length=self._source.length and int(self._source.length),
            step=stepper.step.state(),
            rates=self._rates,
            trainable=[layer.trainable for layer in self._model._flatten_layers()] if remade else [],
            variables=variables,
            models=self._blueprints.pack({"model": self._model}, groups, variables, packer),
            callbacks=self._callbacks.pack(packer),
            first_random=packer.value(origin.first_random),
            random=packer.value(random_state()),
            marks=packer.value(self._marks),
            logs=_pack_logs(packer, self.logs),
            epoch_logs=_pack_logs(packer, self.epoch_logs),
        )

    # Resuming

    def _resume(self, saved: Saved[FitContent]) -> None:
        model, content, epochs = self._model, saved.content, self._arguments["epochs"]
        self._first_epoch, epoch, _, self._last_batches = content.position
        needs_check = saved.edited or content.world == 1 < run.world
        stepper_of(model).step.resume(content.step._replace(done=0) if needs_check else content.step)
        self._marks, self.logs, self.epoch_logs = map(saved.unpack, (content.marks, content.logs, content.epoch_logs))
        self.was_finished = saved.position.end and (content.stopped or epoch >= epochs)
        self._epoch, self.batches, self._cut_short = epoch, self._batches_done(content), bool(self._last_batches)
        self._freeze_as_saved(content.trainable)
        replay = Replay(model, self._arguments, self._sources, content)
        for replayed in replay.epochs():
            self._mark_generators(replayed)
            replay.pass_over(replayed)
        if replay.has_built:
            self._restore(saved)
        if self.batches and epoch < epochs:
            self._resume_within = saved, replay
        elif not replay.has_built and saved.position.step > run.progress.step:
            cause = f"the checkpoint is from epoch {epoch + 1}, beyond what this fit trains"
            run.refuse(f"{cause}. Use `tflaunch restart --fresh`")
        else:
            saved.arrays.close()
        if self.was_finished:
            model.stop_training = content.stopped
        else:
            catalog().discard_later()
        overwrite(model, _initial_epoch=max(epoch, epochs) if self.was_finished else epoch)
        saver().resumed(saved.position.step, finished=self.was_finished)
        if run.is_chief and self.was_finished:
            run.progress.show(self.epoch_logs)

    def _freeze_as_saved(self, trainable: list[bool]) -> None:
        model, layers = self._model, list(self._model._flatten_layers())
        is_unbuilt = model.optimizer and not model.optimizer.built and model.built
        if trainable and is_unbuilt and sum(trainable) < sum(layer.trainable for layer in layers):
            model.optimizer.build(model.trainable_variables)  # it still has the slots of layers that were frozen later
        for layer, is_trainable in zip(layers, trainable, strict=False):
            layer.trainable = is_trainable

    def _batches_done(self, saved: FitContent) -> int:
        """The position in the epoch, in this attempt's batches, whose size may follow the worker count."""
        batches, length, new_length = saved.position.batches, saved.length, self._source.length
        if batches and length and new_length and length != new_length:
            run.notice(
                f"an epoch now has {new_length:,} batches instead of {length:,}, so training goes on at the same "
                "fraction of the epoch. Up to a batch of rows is seen twice, and the result is not that of one size"
            )
            return max(1, batches * new_length // length)
        if self._source.own and batches and saved.world != run.world:
            cause = "the workers' parts of the data have changed"
            run.notice(f"{cause}, so in this epoch some rows are seen twice or not at all")
        return batches

    def _rest_of_epoch(self, steps: Iterator[Any], saved: Saved[FitContent], replay: Replay) -> Iterator[Any]:
        """The steps after the checkpoint's. `on_epoch_begin` has run again, so the state is restored after it."""
        with run.progress.doing("prepare"), run.progress.spending("restore"):
            self._mark_generators(self._epoch)
            replay.skip_into(steps, self.batches)
            self._restore(saved)
            saved.arrays.close()
        yield from steps

    def _restore(self, saved: Saved[FitContent]) -> None:
        content = saved.content
        if content.variables["global seed"]:
            seed_generator.global_seed_generator()
        groups = self._groups()
        if not content.variables["global seed"]:
            del groups["global seed"]
        assign(content.variables, groups, saved.arrays, optional=OF_REPORTS)
        conversion.end_if_wanted(saved, {"model": self._model}, groups)
        self._callbacks.restore(content.callbacks, saved.arrays)
        if self._may_set_generators():
            set_random_state(saved.unpack(content.random))
        for optimizer, then, now in zip(optimizers(self._model), content.rates, self._rates, strict=False):
            if saved.edited and None not in (then, now) and then != now:
                run.notice(f"the script's learning rate is now {now:g}, so that replaces the checkpoint's", "info")
                optimizer.learning_rate = now


def _rate(optimizer: Any) -> float | None:
    rate = optimizer.learning_rate if not hasattr(optimizer, "optimizers") else None
    return float(rate) if isinstance(rate, keras.Variable) else None


def _pack_logs(packer: Packer, logs: Any) -> Any:
    try:
        return packer.value(logs)
    except NotPlain:
        return packer.value({key: float(value) for key, value in logs.items() if getattr(value, "shape", ()) == ()})
