"""MLflow on the workers that record nothing: a store of their own, whatever address the script names.

It holds all that the script logs, and goes when the attempt ends. What it lacks is read from the real store.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.entities import FileInfo, Param, Run, RunData, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.entities import PagedList
from mlflow.store.tracking import SEARCH_MAX_RESULTS_THRESHOLD
from mlflow.store.tracking.file_store import FileStore
from mlflow.tracking._model_registry.utils import _resolve_registry_uri
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache, _resolve_tracking_uri
from mlflow.utils.search_utils import SearchLoggedModelsUtils, SearchUtils

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import mlflow_draws, names, siblings
from tflaunch.worker.patches.trackers.mlflow_reading import Real
from tflaunch.worker.patches.trackers.mlflow_registry import Registry
from tflaunch.worker.patches.trackers.session import note_stand_in

ALLOW = "MLFLOW_ALLOW_FILE_STORE"
PAGE = 1000

_stores = per_run(dict[tuple[str, str], Any])  # one for each address, all in the same folder
_earlier = per_run(dict[str, Any])  # by id: the real runs that the script has written to, as they were before


class Store(FileStore):
    """Files, since they need no further package and no time to set up.

    The script may name any experiment or run of a store that this host lacks, so each is there once it is asked for.
    """

    def __init__(self, folder: str, real: Real) -> None:
        super().__init__(folder)
        self._real = real

    # Experiments

    def get_experiment(self, experiment_id: str | None) -> Any:
        if experiment_id is not None and not self._get_experiment_path(experiment_id := str(experiment_id)):
            real = self._real.read("get_experiment", experiment_id)
            name = real.name if real else os.environ.get("MLFLOW_EXPERIMENT_NAME")
            is_free = name and name not in self._own_experiments()
            self._create_experiment_with_id(
                name if is_free else f"experiment {experiment_id}", experiment_id, None, None
            )
        return super().get_experiment(experiment_id)

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        return self.get_experiment(self.create_experiment(experiment_name))

    def create_experiment(self, name: str, artifact_location: str | None = None, tags: Any = None) -> str:
        """Its artifacts stay here too."""
        if known := self._own_experiments().get(name):
            return known
        given = os.environ.get("MLFLOW_EXPERIMENT_ID") if name == os.environ.get("MLFLOW_EXPERIMENT_NAME") else None
        real = self._real.read("get_experiment_by_name", name)
        number = real.experiment_id if real else given
        if not number or self._get_experiment_path(number):
            number = str(10**9 + int(names.digest(name), 16) % 10**9)  # beyond those that a database counts out
        return str(self._create_experiment_with_id(name, number, None, tags))

    def search_experiments(self, *args: Any, **kwargs: Any) -> Any:
        for real in self._real.search("search_experiments", max_results=PAGE):
            self.get_experiment(real.experiment_id)
        return super().search_experiments(*args, **kwargs)

    def _own_experiments(self) -> dict[str, str]:
        return {one.name: str(one.experiment_id) for one in super().search_experiments()}

    def _real_ids(self, experiment_ids: list[str]) -> list[str]:
        found = (
            self._real.read("get_experiment_by_name", self.get_experiment(one).name)
            or self._real.read("get_experiment", one)
            for one in experiment_ids
        )
        return [real.experiment_id for real in found if real]

    # Runs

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

    def _get_run_info(self, run_uuid: str) -> Any:
        """Each write comes here first, and makes a run of the real store one of this store too."""
        if not self._find_run_root(run_uuid)[1]:
            real = self._real.read("get_run", run_uuid)
            experiment_id = real.info.experiment_id if real else os.environ.get("MLFLOW_EXPERIMENT_ID")
            experiment_id = self.get_experiment(experiment_id).experiment_id
            began, name = (real.info.start_time, real.info.run_name) if real else (0, None)
            made = super().create_run(experiment_id, real.info.user_id if real else "unknown", began, [], name)
            _give_id(self._get_run_dir(experiment_id, made.info.run_id), run_uuid)
            if real:
                _earlier()[run_uuid] = real
                _artifact_repos_cache.pop(run_uuid, None)
                super().update_run_info(run_uuid, real.info.to_proto().status, real.info.end_time, None)
        return super()._get_run_info(run_uuid)

    def get_run(self, run_id: str) -> Any:
        if not self._find_run_root(run_id)[1] and (real := self._real.read("get_run", run_id)):
            return real
        return _with_past(super().get_run(run_id))

    def get_metric_history(
        self, run_id: str, metric_key: str, max_results: int | None = None, page_token: str | None = None
    ) -> Any:
        is_own = bool(self._find_run_root(run_id)[1])
        history = (
            [] if is_own and run_id not in _earlier() else self._real.search("get_metric_history", run_id, metric_key)
        )
        if is_own:
            history = [
                *(one for one in history if _is_old(one.timestamp)),
                *super().get_metric_history(run_id, metric_key),
            ]
        return PagedList(*SearchUtils.paginate(history, page_token, max_results or len(history)))

    def _search_runs(
        self, ids: list[str], filter_string: str, view: int, max_results: int, order_by: Any, page_token: str | None
    ) -> Any:
        """The real runs of this attempt are left out, since this store has its own."""
        real = self._real.search("search_runs", self._real_ids(ids), filter_string, view, PAGE)
        own = super()._search_runs(ids, "", view, SEARCH_MAX_RESULTS_THRESHOLD, None, None)[0]
        own_ids = {one.info.run_id for one in own}
        found = [one for one in real if _is_old(one.info.start_time) and one.info.run_id not in own_ids]
        found += SearchUtils.filter([_with_past(one) for one in own], filter_string)
        return SearchUtils.paginate(SearchUtils.sort(found, order_by), page_token, max_results)

    # Models

    def create_logged_model(self, *args: Any, **kwargs: Any) -> Any:
        chiefs, made = siblings.hear_of_run("mlflow-model"), super().create_logged_model(*args, **kwargs)
        folder = self._get_model_dir(made.experiment_id, made.model_id)
        if not chiefs or Path(folder).with_name(chiefs["id"]).exists():
            return made
        _give_id(folder, chiefs["id"])
        return self.get_logged_model(chiefs["id"])

    def has_model(self, model_id: str) -> bool:
        root = self._find_model_root(model_id)[1]  # a metric that names a real model makes a folder too
        return bool(root) and Path(root, self.META_DATA_FILE_NAME).exists()

    def get_logged_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        real = None if self.has_model(model_id) else self._real.read("get_logged_model", model_id)
        return real or super().get_logged_model(model_id, *args, **kwargs)

    def search_logged_models(
        self,
        experiment_ids: list[str],
        filter_string: str | None = None,
        datasets: Any = None,
        max_results: int | None = None,
        order_by: Any = None,
        page_token: str | None = None,
    ) -> Any:
        real_ids, terms = self._real_ids(experiment_ids), (filter_string, datasets)
        real = self._real.search("search_logged_models", real_ids, *terms) if real_ids else []
        found = [*super().search_logged_models(experiment_ids, *terms, SEARCH_MAX_RESULTS_THRESHOLD)]
        found += [one for one in real if not self.has_model(one.model_id)]
        found = SearchLoggedModelsUtils.sort(found, order_by)
        return PagedList(*SearchUtils.paginate(found, page_token, max_results or PAGE))


def _is_old(milliseconds: int | None) -> bool:
    return (milliseconds or 0) < run.began * 1000


def _with_past(own: Any) -> Any:
    if not (real := _earlier().get(own.info.run_id)):
        return own
    data = RunData(
        [*real.data._metric_objs, *own.data._metric_objs],
        [Param(*pair) for pair in {**real.data.params, **own.data.params}.items()],
        [RunTag(*pair) for pair in {**real.data.tags, **own.data.tags}.items()],
    )
    return Run(own.info, data, real.inputs, real.outputs)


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


def _stand_in(kind: Callable[[str, Real], Any], uri: str, opener: Callable[[str], Any], its_folder: str) -> Any:
    if (key := (its_folder, uri)) not in _stores():
        with _files_allowed() as folder:
            FileStore(folder)  # it makes the default experiment only if it comes first
            _stores()[key] = kind(folder, Real(uri, opener, its_folder))
    return _stores()[key]


def store(original: Any, self: Any, store_uri: str | None = None, *args: Any, **kwargs: Any) -> Any:
    uri = str(_resolve_tracking_uri(store_uri))
    return _stand_in(Store, uri, lambda real: original(self, real), FileStore.TRASH_FOLDER_NAME)


def registry(original: Any, self: Any, store_uri: str | None = None, tracking_uri: str | None = None) -> Any:
    uri = str(_resolve_registry_uri(store_uri))
    return _stand_in(Registry, uri, lambda real: original(self, real, tracking_uri), Registry.MODELS_FOLDER_NAME)


def create(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A run or a model."""
    given = arguments_of(original, self, args, kwargs)
    name = given.get("name") or given.get("run_name") or (given.get("tags") or {}).get("mlflow.runName")
    with mlflow_draws.as_if_made(self.tracking_uri, name):
        return original(self, **given)


def create_version(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    chiefs, made = siblings.hear_of_run("mlflow-version"), original(self, *args, **kwargs)
    return self.store.renumber(made, int(chiefs["version"])) if chiefs.get("name") == made.name else made


def log_files(original: Any, self: Any, run_id: str, *args: Any, **kwargs: Any) -> None:
    """The chief alone may have the file, such as a model that a callback has just saved."""
    self.store._get_run_info(run_id)  # or the files would go to a real run
    with suppress(FileNotFoundError):
        original(self, run_id, *args, **kwargs)


def change_model(original: Any, self: Any, model_id: str, *args: Any, **kwargs: Any) -> None:
    """One of the real store is left to the chief."""
    if self.store.has_model(model_id):
        original(self, model_id, *args, **kwargs)


def _earlier_files(repository: Any, path: str | None) -> Any:
    """The real repository for a folder of a run that the script has written to, and the path within it."""
    own = re.escape(str(siblings.own_folder("mlflow")))
    parts = re.fullmatch(rf"{own}/[^/]+/([^/]+)/artifacts/?(.*)", os.path.join(repository.artifact_dir, path or ""))
    if parts and (real := _earlier().get(parts[1])):
        return get_artifact_repository(real.info.artifact_uri), parts[2].strip("/")
    return None, ""


def list_files(original: Any, self: Any, path: str | None = None) -> Any:
    real, within = _earlier_files(self, path)
    found = {one.path: one for one in original(self, path)}
    for one in real.list_artifacts(within or None) if real else ():
        name = os.path.join(path or "", os.path.basename(one.path))
        found.setdefault(name, FileInfo(name, one.is_dir, one.file_size))
    return [found[name] for name in sorted(found)]


def fetch_files(original: Any, self: Any, artifact_path: str, *args: Any, **kwargs: Any) -> Any:
    """What is asked for of such a run is first copied here, unless the script has logged it anew."""
    real, within = _earlier_files(self, artifact_path)
    if real and not (own := Path(self.artifact_dir, artifact_path)).is_file():
        with tempfile.TemporaryDirectory(dir=run.scratch) as folder, suppress(MlflowException, FileNotFoundError):
            fetched = Path(real.download_artifacts(within, folder))
            for file in [fetched, *fetched.rglob("*")]:
                if file.is_file() and not (place := own / file.relative_to(fetched)).exists():
                    place.parent.mkdir(parents=True, exist_ok=True)
                    file.rename(place)
    return original(self, artifact_path, *args, **kwargs)
