"""The script's real MLflow store, opened only to be read. MLflow itself would make one that is missing."""

import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mlflow.exceptions import MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import get_uri_scheme

from tflaunch.worker.patches.trackers import siblings
from tflaunch.worker.patches.trackers.mlflow_objects import SQLITE

REPAIR_TIME = 10.0  # for the chief to complete a SQLite store, or to undo a write that a kill has cut short


class Real:
    def __init__(self, uri: str, opener: Callable[[str], Any], folder: str) -> None:
        """`folder` is the one that MLflow makes when it opens a store of files."""
        self._uri, self._opener, self._folder = uri, opener, folder
        self._store: Any = None
        self._patience = REPAIR_TIME

    def read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """None if the store lacks what is asked for, or if this host has no such store."""
        self._store = self._store or self._open()
        try:
            return self._store and getattr(self._store, method)(*args, **kwargs)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def search(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """All pages."""
        found: list[Any] = []
        token = None
        while (page := self.read(method, *args, **kwargs, page_token=token)) is not None:
            found += page
            if not (token := page.token):
                break
        return found

    def _open(self) -> Any:
        uri, scheme = self._uri, get_uri_scheme(self._uri)
        if scheme in ("", "file"):
            is_there = os.path.isdir(os.path.join(local_file_uri_to_path(uri), self._folder))
            return self._opener(uri) if is_there else None
        if scheme not in DATABASE_ENGINES:
            return self._opener(uri)
        if uri.startswith(SQLITE):
            if not os.path.isfile(path := uri.removeprefix(SQLITE).partition("?")[0]):
                return None
            # Twice, since SQLAlchemy and SQLite each undo it once.
            uri = f"{SQLITE}file:{quote(quote(os.path.abspath(path)))}?mode=ro&uri=true"
        patience, self._patience = self._patience, 0.0
        return self._opener(uri) if siblings.wait_until(lambda: _is_complete(uri), patience) else None


def _is_complete(uri: str) -> bool:
    """Whether MLflow would find nothing to add to a database."""
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")  # it defines the tables, and needs SQLAlchemy
    utils, errors = importlib.import_module("mlflow.store.db.utils"), importlib.import_module("sqlalchemy.exc")
    engine = utils.create_sqlalchemy_engine(uri)
    try:
        with suppress(errors.DBAPIError), engine.connect() as connection:
            default = "select 1 from experiments where experiment_id = 0"
            return bool(utils._all_tables_exist(engine) and connection.exec_driver_sql(default).first())
        return False
    finally:
        engine.dispose()
