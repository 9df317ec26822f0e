"""The patches of MLflow."""

from functools import partial
from typing import Any

from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.patches.trackers import mlflow_answers as answers
from tflaunch.worker.patches.trackers import mlflow_objects as objects
from tflaunch.worker.patches.trackers import mlflow_runs as runs
from tflaunch.worker.patches.trackers import mlflow_stand_in as stand_in
from tflaunch.worker.patches.trackers.adapter import in_worker, pretends, records

_CLIENT = "mlflow.tracking._tracking_service.client:TrackingServiceClient"
_STORES = "mlflow.tracking._tracking_service.registry:TrackingStoreRegistry"
_REGISTRY_CLIENT = "mlflow.tracking._model_registry.client:ModelRegistryClient"
_REGISTRIES = "mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry"
_LOCAL_FILES = "mlflow.store.artifact.local_artifact_repo:LocalArtifactRepository"
_SEARCHES = (
    "search_runs,search_experiments,search_logged_models,search_model_versions,search_registered_models,"
    "get_experiment_by_name"
)
_MODEL_CHANGES = "log_model_artifact,log_model_artifacts,log_model_params,set_logged_model_tags,delete_logged_model_tag"
_AGAIN = "a later attempt runs the same line again"


def _real(target: str, replacement: Any, why: str = _AGAIN) -> Patch:
    return Patch(target, in_worker(replacement), why=why, when=records)


_stand_in = partial(Patch, why="only the chief writes to the real store", when=pretends)
_agreed = partial(Patch, why="all workers must take the same branches")

PATCHES: Table = {
    "mlflow": [
        _real(f"{_STORES}._get_store_with_resolved_uri", objects.open_store, "a kill would leave half a store"),
        _real(f"{_CLIENT}.create_run", runs.create_run, "each attempt would begin a run of its own"),
        _real("mlflow:ActiveRun.__init__", runs.activate, "a run that is open at a failure must be closed"),
        _real(f"{_CLIENT}.set_terminated", runs.set_terminated, "a run that has ended keeps its status"),
        _real(f"{_CLIENT}.log_metric", runs.log_metric),
        _real(f"{_CLIENT}.log_param", runs.log_param),
        _real(f"{_CLIENT}.log_batch", runs.log_batch),
        _real(f"{_CLIENT}.create_experiment", objects.create_experiment),
        _real(f"{_CLIENT}.create_logged_model", objects.create_model),
        _real(f"{_CLIENT}.finalize_logged_model", objects.finalize_model, "a callback's model is not logged again"),
        _real(f"{_CLIENT}.log_model_params", objects.log_model_params),
        _real(f"{_CLIENT}.log_outputs", objects.log_outputs),
        _real(f"{_REGISTRY_CLIENT}.create_model_version", objects.create_version),
        _stand_in(f"{_STORES}.get_store", stand_in.store),
        _stand_in(f"{_REGISTRIES}.get_store", stand_in.registry),
        _stand_in(f"{_CLIENT}.create_run,create_logged_model", stand_in.create),
        _stand_in(f"{_CLIENT}.log_artifact,log_artifacts", stand_in.log_files),
        _stand_in(f"{_CLIENT}.{_MODEL_CHANGES}", stand_in.change_model),
        _stand_in(f"{_REGISTRY_CLIENT}.create_model_version", stand_in.create_version),
        _stand_in(f"{_LOCAL_FILES}.list_artifacts", stand_in.list_files),
        _stand_in(f"{_LOCAL_FILES}.download_artifacts", stand_in.fetch_files),
        _agreed(f"mlflow:{_SEARCHES}", answers.search),
        _agreed(f"mlflow:MlflowClient.{_SEARCHES}", answers.search),
        _agreed("mlflow:MlflowClient.get_latest_versions,get_model_version_by_alias", answers.resolve),
        _agreed("mlflow:set_experiment,create_experiment", answers.after_chief),
        _agreed("mlflow:MlflowClient.create_experiment", answers.after_chief),
    ],
}
