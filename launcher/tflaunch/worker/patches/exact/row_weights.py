"""A batch rarely divides evenly. Keras counts each worker as 1/N, which gives the rows of a short part more say."""

from __future__ import annotations

from typing import Any

from tflaunch.worker.step import cut


def install() -> None:
    cut.weight_of = _share_of_rows


def _share_of_rows(count: Any, rows: Any) -> Any:
    return count / rows
