"""What a script makes in MLflow beside runs, made once: the store, experiments, models and their versions."""

import importlib
import os
import shutil
import tempfile
from contextlib import suppress
from typing import Any

from mlflow.entities import LoggedModelStatus
from mlflow.exceptions import MlflowException

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import mlflow_draws, names, siblings
from tflaunch.worker.patches.trackers.mlflow_runs import runs
from tflaunch.worker.patches.trackers.session import session

SQLITE = "sqlite:///"

_continued_models = per_run(set[str])
_model_names = per_run(dict[str, str])
_made = per_run(set[str])  # the names of what this attempt has made or been given again


def open_store(original: Any, self: Any, uri: str, *args: Any, **kwargs: Any) -> Any:
    """A new SQLite store appears whole. Making it takes seconds, and one that a kill cuts short cannot be opened."""
    path = uri.removeprefix(SQLITE)
    is_file = uri.startswith(SQLITE) and path not in ("", ":memory:") and not set(path) & set("?%")
    if is_file and not os.path.lexists(path) and os.path.isdir(os.path.dirname(path) or "."):
        with suppress(ImportError, OSError):  # MLflow then makes it in place, or says what is wrong
            _make_store(path)
    return original(self, uri, *args, **kwargs)


def _make_store(path: str) -> None:
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")  # it defines the tables, and needs SQLAlchemy
    utils = importlib.import_module("mlflow.store.db.utils")
    with tempfile.TemporaryDirectory(dir=run.scratch) as folder:
        engine = utils.create_sqlalchemy_engine(f"{SQLITE}{folder}/store")
        utils._initialize_tables(engine)
        engine.dispose()
        beside = shutil.copy(f"{folder}/store", f"{path}.{os.getpid()}.new")
    try:
        os.link(beside, path)  # unlike a rename, it spares a store that another run has made meanwhile
    finally:
        os.unlink(beside)


def _made_earlier(name: str) -> str | None:
    """Only the first call of an attempt is a repeat."""
    is_first = name not in _made()
    _made().add(name)
    return names.recall(name) if is_first else None


def create_experiment(original: Any, self: Any, name: str, *args: Any, **kwargs: Any) -> str:
    key = f"mlflow-experiment-{names.digest(str(name))}"
    if (known := _made_earlier(key)) and (found := self.get_experiment_by_name(name)) and found.experiment_id == known:
        return known
    made: str = original(self, name, *args, **kwargs)
    names.note(key, made)
    return made


def _is_kept(model: Any) -> bool:
    """A model that was complete before the user's `restart` stays as it is, since a version may name it."""
    is_recent = session().is_from_this_launch(model.last_updated_timestamp / 1000)
    return model.status == LoggedModelStatus.READY and not is_recent


def create_model(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(original, self, args, kwargs, defaults=True)
    runs()
    name, model = session().names.take("mlflow-model", given["name"]), None
    if known := names.recall(name):
        with suppress(MlflowException):
            model = self.get_logged_model(known)
    with mlflow_draws.as_if_made(self.tracking_uri, given["name"]):
        if model and model.source_run_id == given["source_run_id"] and not _is_kept(model):
            _continued_models().add(model.model_id)
        else:
            model = original(self, **given)
    names.note(name, model.model_id)
    _model_names()[model.model_id] = name
    siblings.tell_of_run("mlflow-model", {"id": model.model_id})
    return model


def finalize_model(original: Any, self: Any, model_id: str, *args: Any, **kwargs: Any) -> Any:
    model = original(self, model_id, *args, **kwargs)
    if model_id in _model_names():
        session().names.ended.add(_model_names()[model_id])
    return model


def log_model_params(original: Any, self: Any, model_id: str, params: dict[str, Any]) -> Any:
    earlier = self.get_logged_model(model_id).params if model_id in _continued_models() else {}
    return original(self, model_id, {key: value for key, value in params.items() if str(key) not in earlier})


def log_outputs(original: Any, self: Any, run_id: str, models: list[Any]) -> None:
    outputs = self.get_run(run_id).outputs if runs().has_past(run_id) else None
    earlier = {output.model_id for output in outputs.model_outputs} if outputs else set()
    if new := [model for model in models if model.model_id not in earlier]:
        original(self, run_id, new)


def create_version(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(original, self, args, kwargs)
    key = f"mlflow-version-{names.digest(repr((given['name'], given['source'])))}"
    version = None
    if known := _made_earlier(key):
        with suppress(MlflowException):
            version = self.get_model_version(given["name"], known)
    version = version or original(self, **given)
    names.note(key, str(version.version))
    siblings.tell_of_run("mlflow-version", {"name": given["name"], "version": version.version})
    return version
