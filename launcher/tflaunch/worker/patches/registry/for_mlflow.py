"""The patches of MLflow."""

from functools import partial
from typing import Any

from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.patches.trackers import mlflow_objects as objects
from tflaunch.worker.patches.trackers import mlflow_runs as runs
from tflaunch.worker.patches.trackers import mlflow_stand_in as stand_in
from tflaunch.worker.patches.trackers.adapter import in_worker, pretends, records

_CLIENT = "mlflow.tracking._tracking_service.client:TrackingServiceClient"
_STORES = "mlflow.tracking._tracking_service.registry:TrackingStoreRegistry"
_REGISTRY_CLIENT = "mlflow.tracking._model_registry.client:ModelRegistryClient"
_REGISTRIES = "mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry"
_AGAIN = "a later attempt runs the same line again"


def _real(target: str, replacement: Any, why: str = _AGAIN) -> Patch:
    return Patch(target, in_worker(replacement), why=why, when=records)


_stand_in = partial(Patch, how="set", why="only the chief uses the real store", when=pretends)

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
        _stand_in(f"{_CLIENT}.create_run,create_logged_model", stand_in.create, how="wrap"),
        _stand_in(f"{_CLIENT}.log_artifact,log_artifacts", stand_in.log_files, how="wrap"),
    ],
}
