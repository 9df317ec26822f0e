"""Telling the kinds of Optuna's storages apart."""

from typing import Any

import optuna


def backend(storage: Any) -> Any:
    """What lies behind Optuna's cache."""
    return getattr(storage, "_backend", storage) if type(storage).__name__ == "_CachedStorage" else storage


def is_sqlite(storage: Any) -> bool:
    return isinstance(found := backend(storage), optuna.storages.RDBStorage) and found.engine.name == "sqlite"


def is_in_memory(storage: Any) -> bool:
    if is_sqlite(storage):
        return backend(storage).engine.url.database in (None, "", ":memory:")
    return isinstance(storage, optuna.storages.InMemoryStorage)
