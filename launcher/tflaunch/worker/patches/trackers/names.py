"""Knowing a tracker's runs again in a later attempt. The journal holds the id of each, under a name that is made here."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable

from tflaunch.wire import reports
from tflaunch.worker.core.runtime import run

# A date, a time or a long random suffix, which is another one in each attempt.
_CHANGING = re.compile(r"[0-9](?:[-_:./T ]?[0-9]){5,}|(?=[a-f]*[0-9])[0-9a-f]{6,}(?:-[0-9a-f]{4,})*")


def recall(name: str) -> str | None:
    """What an earlier attempt has noted."""
    return run.settings.trackers.get(name)


def note(name: str, value: str) -> None:
    if value != recall(name):
        run.reporter.send(reports.Tracker(type="tracker", name=name, id=value))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


class Names:
    """Runs with the same label are counted in order: `mlflow-0`, `mlflow-1`, or with a label `mlflow-0-5e8ff9bf`."""

    def __init__(self) -> None:
        self.ended: set[str] = set()
        self._taken: set[str] = set()

    def take(self, kind: str, label: str | None = None, is_unfinished: Callable[[str], bool] | None = None) -> str:
        """The name of the run that the script begins now.

        A script that has only ever begun one run, and not finished it, continues it whatever its label is now.
        """
        suffix = f"-{digest(_CHANGING.sub('#', label))}" if label else ""
        name = next(name for number in itertools.count() if (name := f"{kind}-{number}{suffix}") not in self._taken)
        if is_unfinished and not recall(name) and not _of_kind(kind, self._taken):
            earlier = _of_kind(kind, run.settings.trackers)
            if len(earlier) == 1 and is_unfinished(earlier[0]):
                name = earlier[0]
        self._taken.add(name)
        return name

    def resume(self, ended: Iterable[str]) -> None:
        """Pass over the runs that had ended at a checkpoint. Callbacks may have begun them, and do not run again."""
        for name in set(ended) & (self._taken - self.ended):
            run.notice(
                f"the script has skipped a tracker's run that it had ended, so the next one is recorded in its place "
                f"({recall(name)}). Give each run a name of its own"
            )
        self._taken.update(ended)
        self.ended.update(ended)


def _of_kind(kind: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(rf"{kind}-[0-9]+(-[0-9a-f]+)?", name)]


def is_labelled(name: str) -> bool:
    return re.fullmatch(r".*-[0-9]+-[0-9a-f]{8}", name) is not None
