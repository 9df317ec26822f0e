"""The chief's MLflow runs: a later attempt continues them, and leaves out what they hold already.

The functions at the end replace methods of MLflow's inner client, through which the fluent calls, `MlflowClient`,
`autolog` and the callbacks all go.
"""

from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import mlflow
from mlflow.entities import RunStatus
from mlflow.exceptions import MlflowException
from mlflow.utils.async_logging.run_operations import RunOperations
from mlflow.utils.time import get_current_time_millis

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.patches.trackers import mlflow_draws, names, siblings
from tflaunch.worker.patches.trackers.adapter import Adapter, Outcome
from tflaunch.worker.patches.trackers.repeats import Entry
from tflaunch.worker.patches.trackers.session import frame_of, session

STATUS = {"failed": RunStatus.FAILED, "stopped": RunStatus.KILLED}
MAX_AWAITED = 10_000  # of the newest reports. MLflow's queue takes them in order


class Runs(Adapter):
    name = "mlflow"

    def __init__(self) -> None:
        self._stores: dict[str, Any] = {}  # of the open runs, by id
        self.closed: set[str] = set()  # by tflaunch, while the script may go on for a moment
        self._names: dict[str, str] = {}
        self._new: set[str] = set()  # the runs that no earlier attempt has seen
        self._earlier_params: dict[str, dict[str, str]] = {}
        self._given_params: dict[tuple[str, str], str] = {}
        self._unsent: deque[Any] = deque(maxlen=MAX_AWAITED)
        session().enlist(self)
        session().note_launch()

    def send(self) -> None:
        # MLflow's own flush shuts its queue down for a moment, while the script may be logging.
        for _ in range(len(self._unsent)):
            with suppress(MlflowException, IndexError):  # MLflow has logged the failure
                self._unsent.popleft().wait()

    def end(self, outcome: Outcome) -> None:
        self.send()
        for run_id, store in list(self._stores.items()):
            self.closed.add(run_id)
            store.update_run_info(run_id, STATUS[outcome], get_current_time_millis(), None)

    def begin(self, client: Any, label: str | None, create: Any) -> Any:
        def is_unfinished(name: str) -> bool:
            earlier = _find(client, names.recall(name))
            return bool(earlier) and earlier.info.status != "FINISHED"

        name = session().names.take(self.name, label, is_unfinished)
        if begun := _find(client, names.recall(name)):
            client.store.update_run_info(begun.info.run_id, RunStatus.RUNNING, None, None)
            begun = client.get_run(begun.info.run_id)
        else:
            if known := names.recall(name):
                run.notice(f"the MLflow run {known} is not in the chief's store, so a new one holds what follows")
            begun = create()
            self._new.add(begun.info.run_id)
        names.note(name, begun.info.run_id)
        self._names[begun.info.run_id] = name
        self.opened(begun.info.run_id, client.store)
        return begun

    def opened(self, run_id: str, store: Any) -> None:
        self._stores.setdefault(run_id, store)

    def ended(self, run_id: str) -> None:
        self._stores.pop(run_id, None)
        if run_id in self._names:
            session().names.ended.add(self._names[run_id])

    def has_past(self, run_id: str) -> bool:
        return session().has_past and run_id not in self._new

    def is_new_metric(self, client: Any, run_id: str, key: str, value: Any, timestamp: int, step: int) -> bool:
        def earlier() -> list[Entry]:
            history = client.get_metric_history(run_id, key) if self.has_past(run_id) else []
            return [Entry(metric.timestamp / 1000, metric.step, metric.value) for metric in history]

        try:
            entry = Entry(timestamp / 1000, int(step), float(value))
        except (TypeError, ValueError):
            return True  # MLflow says what is wrong with it
        if session().is_beginning_epoch_again():
            return False
        return not session().repeats.is_repeat(f"{run_id}/{key}", entry, earlier)

    def is_new_param(self, client: Any, run_id: str, key: str, value: str) -> bool:
        """False for what an earlier attempt has set. A second value in one attempt is MLflow's to refuse."""
        if not self.has_past(run_id):
            return True
        if run_id not in self._earlier_params:
            self._earlier_params[run_id] = client.get_run(run_id).data.params
        earlier = self._earlier_params[run_id]
        if key not in earlier or self._given_params.setdefault((run_id, key), value) != value:
            return True
        if earlier[key] != value:
            run.notice(
                f"the parameter {key} has changed, which MLflow does not allow, so the run keeps its first value"
            )
        return False

    def queued(self, operations: Any) -> Any:
        if isinstance(operations, RunOperations):
            self._unsent.append(operations)
        return operations


runs = per_run(Runs)


def _find(client: Any, run_id: str | None) -> Any:
    """A run, unless it is gone or deleted."""
    try:
        found = run_id and client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return found if found and found.info.lifecycle_stage == "active" else None


def _nothing_sent(given: dict[str, Any], result: Any = None) -> Any:
    return result if given["synchronous"] else RunOperations([])


def create_run(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(original, self, args, kwargs, defaults=True)
    label = given["run_name"] or (given["tags"] or {}).get("mlflow.runName")
    with mlflow_draws.as_if_made(self.tracking_uri, label):
        begun = runs().begin(self, label and str(label), partial(original, self, **given))
    siblings.tell_of_run("mlflow", {"id": begun.info.run_id, "name": begun.info.run_name})
    return begun


def activate(original: Any, self: Any, active: Any) -> None:
    """Also for a run that the script opens by its id."""
    original(self, active)
    runs().opened(active.info.run_id, mlflow.tracking._get_store())


def set_terminated(original: Any, self: Any, run_id: str, *args: Any, **kwargs: Any) -> None:
    if run_id not in runs().closed:
        original(self, run_id, *args, **kwargs)
        runs().ended(run_id)


def log_metric(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(original, self, args, kwargs, defaults=True)
    if given["timestamp"] is None:
        given["timestamp"] = get_current_time_millis()
    metric = given["key"], given["value"], given["timestamp"], given["step"] or 0
    if not runs().is_new_metric(self, given["run_id"], *metric):
        return _nothing_sent(given)
    return runs().queued(original(self, **given))


def log_param(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(original, self, args, kwargs, defaults=True)
    if not runs().is_new_param(self, given["run_id"], given["key"], str(given["value"])):
        return _nothing_sent(given, given["value"])
    return runs().queued(original(self, **given))


def log_batch(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(original, self, args, kwargs, defaults=True)
    if frame_of("log_model_metrics_for_step", "mlflow.models.model"):  # it links old values to a model
        return original(self, **given)
    run_id, metrics, params = given["run_id"], given["metrics"], given["params"]
    is_new = partial(runs().is_new_metric, self, run_id)
    given["metrics"] = [one for one in metrics if is_new(one.key, one.value, one.timestamp, one.step)]
    given["params"] = [one for one in params if runs().is_new_param(self, run_id, one.key, one.value)]
    return runs().queued(original(self, **given)) or _nothing_sent(given)
