"""MLflow on the workers that record nothing: a store of their own, whatever address the script names.

It answers as the real one does for all that the script has logged, and goes when the attempt ends.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.store.model_registry.file_store import FileStore as Registry
from mlflow.store.tracking.file_store import FileStore

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import per_run
from tflaunch.worker.patches.trackers import mlflow_draws, siblings
from tflaunch.worker.patches.trackers.session import note_stand_in

ALLOW = "MLFLOW_ALLOW_FILE_STORE"


class Store(FileStore):
    """Files, since they need no further package and no time to set up.

    The script may name any experiment or run of the real store, so each is there once it is asked for.
    """

    def get_experiment(self, experiment_id: str | None) -> Any:
        if experiment_id is not None and not self._get_experiment_path(experiment_id := str(experiment_id)):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
            is_free = name and not super().get_experiment_by_name(name)
            self._create_experiment_with_id(
                name if is_free else f"experiment {experiment_id}", experiment_id, None, None
            )
        return super().get_experiment(experiment_id)

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        return self.get_experiment(self.create_experiment(experiment_name))

    def create_experiment(self, name: str, artifact_location: str | None = None, tags: Any = None) -> str:
        """Its artifacts stay here too."""
        known = {one.name: one.experiment_id for one in self.search_experiments()}
        if name in known:
            return str(known[name])
        given = os.environ.get("MLFLOW_EXPERIMENT_ID") if name == os.environ.get("MLFLOW_EXPERIMENT_NAME") else None
        number = given or next(str(n) for n in itertools.count(1) if not self._get_experiment_path(str(n)))
        return str(self._create_experiment_with_id(name, number, None, tags))

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Any, run_name: str | None) -> Any:
        chiefs = siblings.hear_of_run("mlflow")
        is_named = run_name or any(tag.key == "mlflow.runName" for tag in tags or [])
        made = super().create_run(
            experiment_id, user_id, start_time, tags, run_name if is_named else chiefs.get("name")
        )
        if not chiefs or self._find_run_root(chiefs["id"])[1]:
            return made
        _give_id(self._get_run_dir(made.info.experiment_id, made.info.run_id), chiefs["id"])
        return self.get_run(chiefs["id"])

    def create_logged_model(self, *args: Any, **kwargs: Any) -> Any:
        chiefs, made = siblings.hear_of_run("mlflow-model"), super().create_logged_model(*args, **kwargs)
        folder = self._get_model_dir(made.experiment_id, made.model_id)
        if not chiefs or Path(folder).with_name(chiefs["id"]).exists():
            return made
        _give_id(folder, chiefs["id"])
        return self.get_logged_model(chiefs["id"])

    def _get_run_info(self, run_uuid: str) -> Any:
        if not self._find_run_root(run_uuid)[1]:
            experiment_id = self.get_experiment(os.environ.get("MLFLOW_EXPERIMENT_ID")).experiment_id
            made = super().create_run(experiment_id, "unknown", 0, [], None)
            _give_id(self._get_run_dir(experiment_id, made.info.run_id), run_uuid)
        return super()._get_run_info(run_uuid)


def _give_id(folder: str, new: str) -> None:
    """To a run or a model that has just been made. Its folder is named by its id."""
    meta = Path(folder, FileStore.META_DATA_FILE_NAME)
    meta.write_text(meta.read_text().replace(meta.parent.name, new))
    meta.parent.rename(meta.parent.with_name(new))


@contextmanager
def _files_allowed() -> Iterator[str]:
    before, os.environ[ALLOW] = os.environ.get(ALLOW), "true"
    note_stand_in("mlflow")
    try:
        yield str(siblings.own_folder("mlflow"))
    finally:
        os.environ.pop(ALLOW) if before is None else os.environ.update({ALLOW: before})


@per_run
def _store() -> Any:
    with _files_allowed() as folder:
        return Store(folder)


@per_run
def _registry() -> Any:
    _store()
    with _files_allowed() as folder:
        return Registry(folder)


def store(*args: Any, **kwargs: Any) -> Any:
    return _store()


def registry(*args: Any, **kwargs: Any) -> Any:
    return _registry()


def create(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A run or a model."""
    given = arguments_of(original, self, args, kwargs)
    name = given.get("name") or given.get("run_name") or (given.get("tags") or {}).get("mlflow.runName")
    with mlflow_draws.as_if_made(self.tracking_uri, name):
        return original(self, **given)


def log_files(original: Any, *args: Any, **kwargs: Any) -> None:
    """The chief alone may have the file, such as a model that a callback has just saved."""
    with suppress(FileNotFoundError):
        original(*args, **kwargs)
