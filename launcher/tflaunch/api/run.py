"""A run, as the Python interface and the commands hold it."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tflaunch import text
from tflaunch.errors import RunFailed
from tflaunch.runs import following
from tflaunch.store import arguments, runs
from tflaunch.store.summary import EXIT_CODES, Summary
from tflaunch.wire import targets

if TYPE_CHECKING:
    from tflaunch.runs.exporting import Exported
    from tflaunch.runs.fetching import Fetch


class Status(dict[str, Any]):
    """What `tflaunch status --json` prints. Each key is also an attribute."""

    name: str
    state: str
    message: str
    step: int
    restarts: int
    metrics: dict[str, float | None]
    workers: list[dict[str, Any]]
    failures: list[dict[str, Any]]

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    @property
    def exit_code(self) -> int | None:
        """That of `tflaunch up`, or None while the run is live."""
        return EXIT_CODES.get(self.state)

    @property
    def outcome(self) -> str:
        return f"{self.name} {following.outcome(Summary(state=self.state, step=self.step, message=self.message))}"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For a notebook's cell that ends in `run.wait()`."""
        printer.text(text.printable(f"<{self.outcome}>"))


class Run:
    """`launch` returns one. `Run(name)` finds one that was started elsewhere, and `Run()` the latest.

    A run does not depend on this object or this process, and goes on when they are gone.
    """

    def __init__(self, name: str | None = None) -> None:
        self.paths = runs.find(name)
        self._has_shown = False

    @property
    def name(self) -> str:
        return self.paths.root.name

    @property
    def dir(self) -> Path:
        """The run's folder, with its logs, its checkpoints, and the files that came back from a host."""
        return self.paths.root

    def __repr__(self) -> str:
        return f"tflaunch.Run({self.name!r})"

    def status(self) -> Status:
        return Status(arguments.public(following.summarize(self.paths)))

    def wait(self, timeout: float | None = None, *, quiet: bool = False) -> Status:
        """Print the chief's output until the run ends, however it ends. Ctrl-C checkpoints and stops it, as in `up`.

        After `timeout` seconds it raises a `TimeoutError`, and the run goes on. With `quiet`, it prints nothing, and
        Ctrl-C ends only the wait.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

        def is_late(_: object = None) -> bool:
            return time.monotonic() >= deadline

        if not quiet:
            self._watch(is_late)
        if not (summary := following.wait(self.paths, is_late)).ended:
            raise TimeoutError(f"{self.name} is still {summary.state} after {timeout} s, and goes on.")
        return Status(arguments.public(summary))

    def _watch(self, is_late: Callable[[], bool]) -> None:
        from tflaunch.ui.watch import watch

        if self._has_shown and following.summarize(self.paths).ended:
            return
        follower, from_start = following.RunFollower(self.paths, cached=False), not self._has_shown
        self._has_shown = True
        try:
            watch(self.dir, follower.poll, from_start=from_start, detached=is_late)
        except KeyboardInterrupt:
            following.stop(self.paths, force=False)
            text.say(f"stopping {self.name} after a checkpoint. `restart` continues it")
            raise

    def result(self, timeout: float | None = None, *, quiet: bool = False) -> Any:
        """Wait as `wait` does, and give what the function returned on the chief. Other targets give None.

        It raises a `RunFailed` unless the run has succeeded.
        """
        status = self.wait(timeout, quiet=quiet)
        if status.state != "succeeded":
            last = status.failures[-1] if status.state == "failed" and status.failures else {}
            more = [part for key in ("message", "detail") if (part := last.get(key, "")) not in status.outcome]
            raise RunFailed(text.printable("\n".join([status.outcome, *more])))
        if targets.kind(status.script) != "function":
            return None
        if not self.paths.result.exists():
            raise RunFailed(
                f"{self.name} has no result: its function exited without returning, or {self.paths.result} is gone."
            )
        value, problem = pickle.loads(self.paths.result.read_bytes())
        if problem:
            raise RunFailed(f"{self.name} has succeeded, but {problem}.")
        return value

    def logs(self, rank: int | None = None, attempt: int | None = None) -> str:
        """The workers' output so far, as `tflaunch logs` prints it."""
        from tflaunch.runs import logs

        copier = logs.Verbatim(out := io.BytesIO(), headings=None in (rank, attempt))
        logs.copy(self.paths, rank, attempt, copier, follow=False)
        return out.getvalue().decode(errors="replace")

    def stacks(self) -> str:
        """Where each worker of a live run is in its Python code, as `tflaunch stacks` prints it."""
        from tflaunch.runs.stacks import describe

        return describe(self.paths)[0]

    def fetch(self) -> Fetch:
        """Bring the files that a remote chief has written so far to `dir`."""
        from tflaunch.runs.fetching import fetch

        return fetch(self.paths)

    def export(self, path: str | Path, *, fit: int | None = None, model: str | None = None) -> Exported:
        """Write the model of the newest checkpoint, to a name that ends in `.keras` or `.weights.h5`."""
        from tflaunch.runs.exporting import export

        return export(self.paths, Path(path).expanduser(), call=fit, model=model)

    def down(self, *, now: bool = False) -> Status:
        """Checkpoint, unless `now` is set, and stop. It returns once no process is left."""
        following.stop(self.paths, force=now)
        return self.wait(quiet=True)

    def restart(self, args: Sequence[object] | None = None, *, workers: int | None = None, fresh: bool = False) -> Run:
        """Continue from the last checkpoint, with `args` in place of the script's own if given. It returns at once."""
        from tflaunch.api import jupyter, keywords
        from tflaunch.runs import restarting

        words = None if args is None else list(map(str, keywords.sequence(args)))
        restarting.restart(
            self.paths, words, None if workers is None else keywords.checked("workers", workers), fresh=fresh
        )
        self._has_shown = False
        jupyter.show(self.paths)
        return self

    def scale(self, workers: int) -> Status:
        """Change a live run's size without losing a step. A `RunFailed` says why it has not got there."""
        from tflaunch.api import keywords
        from tflaunch.runs import scaling

        code, outcome = scaling.scale(self.paths, keywords.checked("workers", workers))
        if code:
            raise RunFailed(f"{self.name} {outcome}", code)
        return self.status()
