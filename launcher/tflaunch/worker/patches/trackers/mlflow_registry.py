"""The model registry of a worker that records nothing. A registered model is copied into it when it is first named."""

import shutil
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import RegisteredModelTag
from mlflow.store.model_registry.file_store import FileModelVersion, FileStore

from tflaunch.worker.patches.trackers.mlflow_reading import Real

PAGE = 100
COPIED = (
    *("name", "creation_timestamp", "last_updated_timestamp", "description", "user_id", "current_stage"),
    *("source", "run_id", "run_link", "status", "model_id"),
)


class Registry(FileStore):
    def __init__(self, folder: str, real: Real) -> None:
        super().__init__(folder)
        self._real = real
        self._named: set[str] = set()

    def _get_registered_model_path(self, name: str) -> str:
        path = str(super()._get_registered_model_path(name))
        if name not in self._named:
            self._named.add(name)
            if not Path(path).exists() and (model := self._real.read("get_registered_model", name)):
                self._copy(model)
        return path

    def _copy(self, model: Any) -> None:
        """Without the files of its versions."""
        name, versions = model.name, set()
        super().create_registered_model(
            name, [RegisteredModelTag(*tag) for tag in model.tags.items()], model.description
        )
        quoted = f'"{name}"' if "'" in name else f"'{name}'"
        for version in self._real.search("search_model_versions", f"name = {quoted}", PAGE):
            facts = {key: getattr(version, key) for key in COPIED}
            facts["current_stage"] = facts["current_stage"] or "None"
            Path(folder := self._get_model_version_dir(name, version.version)).mkdir()
            self._save_model_version_as_meta_file(
                FileModelVersion(version=int(version.version), **facts), folder, False
            )
            for tag in version.tags.items():
                self.set_model_version_tag(name, version.version, RegisteredModelTag(*tag))
            versions.add(str(version.version))
        for alias, number in model.aliases.items():
            if str(number) in versions:
                self.set_registered_model_alias(name, alias, number)

    def create_registered_model(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The chief may have made it a moment ago."""
        if Path(self._get_registered_model_path(name)).exists():
            return self.get_registered_model(name)
        return super().create_registered_model(name, *args, **kwargs)

    def get_model_version_download_uri(self, name: str, version: Any) -> str:
        own = self._fetch_file_model_version_if_exists(name, version)
        return str(own.storage_location or self._real.read("get_model_version_download_uri", name, version))

    def search_registered_models(self, filter_string: str | None = None, *args: Any, **kwargs: Any) -> Any:
        for model in self._real.search("search_registered_models", filter_string, PAGE):
            self._get_registered_model_path(model.name)
        return super().search_registered_models(filter_string, *args, **kwargs)

    def search_model_versions(self, filter_string: str | None = None, *args: Any, **kwargs: Any) -> Any:
        for version in self._real.search("search_model_versions", filter_string, PAGE):
            self._get_registered_model_path(version.name)
        return super().search_model_versions(filter_string, *args, **kwargs)

    def renumber(self, made: Any, number: int) -> Any:
        """Give a new version the chief's number. It takes the place of the chief's, if that was copied."""
        if int(made.version) != number:
            own = self._fetch_file_model_version_if_exists(made.name, made.version)
            shutil.rmtree(folder := self._get_model_version_dir(made.name, number), ignore_errors=True)
            Path(self._get_model_version_dir(made.name, made.version)).rename(folder)
            own._version = number
            self._save_model_version_as_meta_file(own)
        return self.get_model_version(made.name, number)
