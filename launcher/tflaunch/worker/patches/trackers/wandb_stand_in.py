"""W&B on the workers that record nothing: its disabled mode, made to answer as the chief's run does."""

import os
from functools import cache, partial
from typing import Any

import wandb

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import siblings
from tflaunch.worker.patches.trackers.session import note_stand_in

_CHANGES = ("save", "delete", "link", "unlink")  # of an artifact

_disabled_by_script = per_run(set[int])  # calls of `wandb.init`


class UsedArtifact:
    """Looked up only when it is read, since a script may use an artifact just to link the run to it."""

    def __init__(self, settings: Any, name: str, type: str | None) -> None:
        place = {"entity": settings.entity, "project": settings.project}
        self._find = cache(lambda: wandb.Api({key: it for key, it in place.items() if it}).artifact(name, type))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return add_nothing if name in _CHANGES else getattr(self._find(), name)

    def __getitem__(self, name: str) -> Any:
        return self._find()[name]


def disable(original: Any, self: Any, given: Any) -> None:
    """In place of the login, which is the first step of `wandb.init`."""
    note_stand_in("wandb")
    mode = given.mode if "mode" in given.model_fields_set else self._wl.settings.mode
    (_disabled_by_script().add if mode == "disabled" else _disabled_by_script().discard)(id(self))
    (own := siblings.own_folder("wandb")).mkdir(exist_ok=True)
    given.mode, given.root_dir = "disabled", str(own)


def begin(original: Any, self: Any, settings: Any, config: Any) -> Any:
    if id(self) in _disabled_by_script():
        chiefs = {}
    elif wandb.run and settings.reinit not in (True, "finish_previous", "create_new"):
        return wandb.run
    else:
        chiefs = siblings.hear_of_run("wandb")
    if chiefs:
        settings.run_id, settings.project = chiefs["id"], chiefs["project"] or settings.project
        settings.run_name = settings.run_name or chiefs["name"]
    active, name = wandb.run, settings.run_name
    made = original(self, settings, config)
    made._settings.run_name, made._settings.entity = name, chiefs.get("entity", made._settings.entity) or None
    made._settings.root_dir = str(siblings.own_folder("wandb"))
    os.makedirs(made._settings.files_dir, exist_ok=True)
    vars(made).update(_chiefs_dir=chiefs.get("dir"))
    if id(self) not in _disabled_by_script():
        vars(made).update(use_artifact=partial(_use_artifact, made), use_model=partial(_use_model, made))
    made.config.update({key: value for key, value in chiefs.get("config", {}).items() if key not in made.config})
    for user, locked in (("sweep", config.sweep_no_artifacts), ("launch", config.launch_no_artifacts)):
        made.config.merge_locked(locked, user=user, _allow_val_change=True)
    if settings.reinit != "create_new":
        wandb.sdk.wandb_init._set_global_run(made)
    elif active:
        wandb.sdk.wandb_init._set_global_run(active)
    else:
        wandb.sdk.lib.module.unset_globals()
    return made


def folder(self: Any) -> str:
    """The chief's, so that a file that the script writes there is one file."""
    return str(vars(self).get("_chiefs_dir") or self._settings.files_dir)


def leave(self: Any, *error: Any) -> None:
    self.finish()


def _use_artifact(self: Any, artifact_or_name: Any, type: str | None = None, *args: Any, **kwargs: Any) -> Any:
    is_name = isinstance(artifact_or_name, str)
    return UsedArtifact(self._settings, artifact_or_name, type) if is_name else artifact_or_name


def _use_model(self: Any, name: str) -> str:
    """As W&B gives it: the model's one file, or else its folder."""
    path = str(UsedArtifact(self._settings, name, None).download())
    return os.path.join(path, files[0]) if len(files := os.listdir(path)) == 1 else path


def login(*args: Any, **kwargs: Any) -> bool:
    return True


def add_nothing(*args: Any, **kwargs: Any) -> None:
    """An artifact would copy each file to W&B's staging folder, and the chief alone may have it."""


def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self


def refuse_sweep(*args: Any, **kwargs: Any) -> None:
    run.refuse(
        "each worker would get other settings from a W&B sweep that the script runs itself. "
        "Have `wandb agent` start `tflaunch up`, or use `tflaunch sweep`"
    )
