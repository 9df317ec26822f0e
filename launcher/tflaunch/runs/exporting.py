"""Writing the model of a run's newest checkpoint as a file that Keras loads."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tflaunch import text
from tflaunch.backends import registry
from tflaunch.backends.kubernetes import manifests
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs import converting
from tflaunch.store import checkpoints, journal, model_files, ownership, runs, stored
from tflaunch.store.blueprints import Blueprint
from tflaunch.store.checkpoints import Position
from tflaunch.store.model_files import Opened
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary

MODEL, WEIGHTS = ".keras", ".weights.h5"
COPY_TIME = 15.0  # for a remote chief's checkpoint to arrive
MAX_RACES = 20


@dataclass(frozen=True)
class Exported:
    path: Path
    step: int
    model: str  # its name
    site: str  # the line of the training call
    notes: list[str]  # what the user must know to use the file


def export(
    paths: RunPaths,
    output: Path,
    *,
    call: int | None = None,
    model: str | None = None,
    say: Callable[[str], None] = text.say,
) -> Exported:
    """`call` counts the script's training calls from 1, and `model` is a keyword of `tflaunch.track`."""
    _check_output(output)
    config, summary = stored.config(paths), _journal(paths)
    folder = _folder(paths, config, summary)
    _await_copy(paths, folder, summary)
    damaged: set[Position] = set()
    for _ in range(MAX_RACES):
        checkpoint, opened = _open_newest(paths, folder, summary, call, damaged, say)
        position, content = Position.parse(checkpoint.name), opened.content
        assert position
        with suppress(checkpoints.Damaged), ExitStack() as stack:
            stack.enter_context(closing(opened))
            if "models" not in content:
                say("this checkpoint is from an earlier tflaunch, so the script is run up to its training call")
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tflaunch-")))
                opened = stack.enter_context(closing(converting.convert(paths, config, checkpoint, opened, scratch)))
            blueprint = _choose(opened.content["models"], model, output)
            with _replacing(output) as file:
                if output.name.endswith(MODEL):
                    model_files.write_model(opened, blueprint, file, Path(file.name).parent)
                else:
                    model_files.write_weights(opened, blueprint, file)
            notes = [*_on_choice(paths, folder, summary, position, call), *_on_use(content, blueprint, output)]
            return Exported(output, position.step, blueprint["name"], content["call"]["site"], notes)
    raise UsageError(f"the checkpoints in {folder} are replaced faster than they can be read. Try again.")


def _check_output(output: Path) -> None:
    if not output.name.endswith((MODEL, WEIGHTS)):
        raise UsageError(
            f"--output: {output} must end in {MODEL} for the whole model, or in {WEIGHTS} for its weights."
        )
    if os.path.exists(output) and not os.path.isfile(output):
        raise UsageError(f"--output: {output} exists and is not a file. Give another name.")
    if os.path.exists(output) and not os.access(output, os.W_OK):
        raise UsageError(f"--output: {output} is read-only. Give another name.")


def _journal(paths: RunPaths) -> Summary:
    """The checkpoints speak for themselves where it is lost."""
    with suppress(OSError):
        return journal.fold(paths)
    return Summary()


def _folder(paths: RunPaths, config: RunConfig, summary: Summary) -> Path:
    name = paths.root.name
    if config.raw:
        raise UsageError(f"{name} was started with --raw, so it has no checkpoints. Only its script saves its model.")
    if config.search:
        raise UsageError(f"{name} is part of a search, whose tuner keeps the trials' models. Ask the tuner for them.")
    if (backend := registry.named(config.scheduler)) and not backend.SHARES_FILES:
        raise UsageError(
            f"the checkpoints of {name} are on its volume claim, which this machine cannot read. In a pod that mounts "
            f"the claim, run `TFLAUNCH_HOME={manifests.volume_folder(config)} tflaunch export {name} -o FILE`."
        )
    if not (config.checkpoint_dir and os.path.isdir(config.checkpoint_dir)):
        return paths.checkpoints
    folder, run = Path(config.checkpoint_dir), ownership.Owner.here(config.run_id, paths.root)
    if checkpoints.holds_any(folder) and not ownership.belongs_to(folder, run, summary.checkpoint_step):
        raise UsageError(f"the checkpoints in {folder} are not those of {name}, but of another run of that name.")
    return folder


def _await_copy(paths: RunPaths, folder: Path, summary: Summary) -> None:
    deadline, step = time.monotonic() + COPY_TIME, summary.checkpoint_step
    while step is not None and runs.is_supervised(paths) and time.monotonic() < deadline:
        if any(position.step >= step for position in checkpoints.scan(folder)):
            return
        time.sleep(0.05)


def _candidates(paths: RunPaths, folder: Path, summary: Summary, call: int | None) -> list[Position]:
    """Those of one call, newest first. Another call's may be of another model, so none stands in for a damaged one."""
    name, found = paths.root.name, [one for one in checkpoints.scan(folder) if one.fit not in summary.void_fits]
    fits = sorted({position.fit for position in found})
    if not found and summary.checkpoint_step is not None:
        where = f"the checkpoint of step {summary.checkpoint_step:,} is not in {folder}"
        raise UsageError(f"{where}. It has been deleted, or has not been copied from the host of {name}'s chief.")
    if not found:
        when = "yet" if runs.is_supervised(paths) or not summary.ended else "to export"
        raise UsageError(f"{name} has no checkpoint {when}. They are made during `fit` and in a tracked loop.")
    if call and call > len(fits):
        raise UsageError(f"--fit: {name} has checkpoints of only {text.plural(len(fits), 'training call')}.")
    fit = fits[call - 1] if call else found[-1].fit
    return [position for position in reversed(found) if position.fit == fit]


def _open_newest(
    paths: RunPaths,
    folder: Path,
    summary: Summary,
    call: int | None,
    damaged: set[Position],
    say: Callable[[str], None],
) -> tuple[Path, Opened]:
    while left := [one for one in _candidates(paths, folder, summary, call) if one not in damaged]:
        checkpoint = folder / left[0].name
        try:
            return checkpoint, Opened.at(checkpoint)
        except checkpoints.TooNew as error:
            raise UsageError(str(error)) from None
        except checkpoints.Damaged as damage:
            if checkpoint.exists():  # or a live run has pruned it, and has a newer one
                damaged.add(left[0])
                say(f"warning: skipped the damaged checkpoint of step {left[0].step:,}: {damage}")
    raise UsageError(f"every checkpoint of that training call in {folder} is damaged, so there is nothing to export.")


def _choose(models: dict[str, Blueprint], key: str | None, output: Path) -> Blueprint:
    if not models:
        raise UsageError("the checkpoint is of a loop that gave no Keras model to `tflaunch.track`.")
    named = [one for name, one in models.items() if key in (None, name)]
    named = named or [one for one in models.values() if one["name"] == key]
    if len(named) != 1:
        problem = f'no model named "{key}"' if key else text.plural(len(models), "model")
        raise UsageError(f"the checkpoint has {problem}. Choose with --model: {', '.join(models)}.")
    if not (blueprint := named[0])["groups"]:
        raise UsageError(f"the model {blueprint['name']} cannot be exported: {blueprint['obstacle']}.")
    if blueprint["archive"] is None and output.name.endswith(MODEL):
        raise UsageError(
            f"the model {blueprint['name']} cannot be written as {MODEL}: {blueprint['obstacle']}. "
            f"Export it as {WEIGHTS}, and load that into the script's model."
        )
    return blueprint


@contextmanager
def _replacing(output: Path) -> Iterator[IO[bytes]]:
    """A file that takes the output's place once it is whole. A link there goes on leading to it."""
    target = Path(os.path.realpath(output))
    pending = target.with_name(f".tflaunch-{os.urandom(6).hex()}.part")
    try:
        with cannot(f"write {output}"):
            target.parent.mkdir(parents=True, exist_ok=True)
        with cannot(f"write {output}"), open(pending, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                pending.chmod(target.stat().st_mode & 0o777)
            pending.replace(target)
    finally:
        with suppress(OSError):
            pending.unlink()


def _on_choice(paths: RunPaths, folder: Path, summary: Summary, position: Position, call: int | None) -> Iterator[str]:
    found = [one for one in checkpoints.scan(folder) if one.fit not in summary.void_fits]
    fits = sorted({position.fit, *(one.fit for one in found)})
    if len(fits) > 1:
        yield f"This is training call {fits.index(position.fit) + 1} of {len(fits)}. --fit chooses another."
    if not call and (step := summary.checkpoint_step or 0) > max([position.step, *(one.step for one in found)]):
        yield f"{paths.root.name} has made a later checkpoint, at step {step:,}, which is not on this machine."


def _on_use(content: dict[str, Any], blueprint: Blueprint, output: Path) -> Iterator[str]:
    if any("best_weights" in state for state in content.get("callbacks", {}).values()):
        yield "These are the weights of that step, and not the best ones, to which EarlyStopping goes back afterwards."
    if names := [name for name, _ in content["variables"].get("step's variables", [])]:
        yield f"The training step also uses variables that Keras does not save with the model: {', '.join(names[:5])}."
    if output.name.endswith(MODEL):
        needs = [f"custom_objects for {', '.join(blueprint['custom'])}"] * bool(blueprint["custom"])
        needs += ["safe_mode=False for its lambda"] * blueprint["has_lambda"]
        if needs or blueprint["package"] != "keras":
            loader = f"{blueprint['package']}.saving.load_model"
            yield f"Load it with {loader}" + f", and give that {' and '.join(needs)}" * bool(needs) + "."
