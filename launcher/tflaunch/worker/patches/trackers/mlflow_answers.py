"""MLflow's searches, answered by the chief for the workers on its host.

Scripts branch on them, and a worker that looked for itself could find what the chief has logged a few lines further on.
"""

import base64
import os
import pickle
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from tflaunch.worker.core.runtime import run
from tflaunch.worker.patches.trackers import names, siblings


def search(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For the script's own calls. Those that MLflow makes differ between the chief and the others."""
    line, is_direct = _caller()
    return _agree(line, original, args, kwargs) if is_direct else original(*args, **kwargs)


def resolve(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For the version that an alias or a stage stands for, also when MLflow asks in order to load it."""
    return _agree(_caller()[0], original, args, kwargs)


def after_chief(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For a call that may make an experiment. The others then find it in the real store, and take its id."""
    line, is_direct = _caller()
    if is_direct:
        siblings.hear_of_run(line)
    try:
        return original(*args, **kwargs)
    finally:
        if is_direct:
            siblings.tell_of_run(line, {})


def _caller() -> tuple[str, bool]:
    """A name for the line that has called MLflow, and whether it has called the patched function itself."""
    frame: FrameType = sys._getframe(1)
    is_direct = True
    while (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in ("mlflow", "tflaunch"):
        is_direct = is_direct and package != "mlflow"
        if not frame.f_back:
            break
        frame = frame.f_back
    return f"mlflow-{names.digest(f'{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}')}", is_direct


def _agree(line: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if run.world == 1 or run.is_verifying or not run.reporter.is_worker:
        return original(*args, **kwargs)
    given = [arg for arg in args if type(arg).__name__ != "MlflowClient"]
    question = names.digest(repr((original.__name__, given, kwargs)))
    if run.is_chief:
        answers: dict[str, str] = {}  # after an error, each worker meets its own
        try:
            answer = original(*args, **kwargs)
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                answers = {question: base64.b64encode(pickle.dumps(answer)).decode()}
            return answer
        finally:
            siblings.tell_of_run(line, answers)
    if packed := siblings.hear_of_run(line).get(question):
        return pickle.loads(base64.b64decode(packed))
    answer = original(*args, **kwargs)
    run.notice(
        f"a worker could not get the chief's answer to `{original.__name__}`, and has looked in the MLflow store that "
        "its own host sees. The answers can differ, so the script must not branch on them"
    )
    return answer
