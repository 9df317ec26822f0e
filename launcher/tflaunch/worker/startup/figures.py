"""What becomes of the things that a notebook displays: pictures are kept in the run's folder, and the rest is printed."""

import base64
from typing import Any

from IPython.core.displaypub import DisplayPublisher

from tflaunch.store.files import write_atomically
from tflaunch.wire import reports
from tflaunch.worker.core.runtime import run

_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif", "image/svg+xml": "svg"}


class Figures(DisplayPublisher):
    """A picture is named by its cell and its place there, so a recovery replaces it."""

    def begin_cell(self, number: int) -> None:
        self._cell, self._count = number, 0

    def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:
        if not (kind := next((kind for kind in _SUFFIXES if kind in data), None)):
            if shown := data.get("text/markdown") or data.get("text/plain"):
                print(shown)
        elif run.is_chief:
            self._keep(data[kind], _SUFFIXES[kind])

    def clear_output(self, wait: bool = False) -> None:
        """A plot that is drawn again after each epoch then takes the place of the last one."""
        self._count = 0

    def _keep(self, picture: str | bytes, suffix: str) -> None:
        if isinstance(picture, str):
            picture = picture.encode() if suffix == "svg" else base64.b64decode(picture)
        self._count += 1
        run.paths.figures.mkdir(exist_ok=True)
        write_atomically(run.paths.figures / (name := f"cell-{self._cell}-{self._count}.{suffix}"), picture)
        run.reporter.send(reports.File(type="file", path=str(run.paths.figures)))
        print(f"[figure: {run.paths.figures.name}/{name}]")
