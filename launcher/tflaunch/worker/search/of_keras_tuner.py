"""KerasTuner in its own distributed mode, with what that lacks: recovery, a closed port, and hosts with their own disks."""

import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from keras_tuner.src import protos
from keras_tuner.src.distribute.oracle_chief import OracleServicer
from keras_tuner.src.engine.trial import Trial

from tflaunch.config.placement import endpoint
from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import aside, names
from tflaunch.worker.search import role
from tflaunch.worker.search.chief import Chief
from tflaunch.worker.search.line import Message
from tflaunch.worker.search.searcher import IDLE_PAUSE, Searcher, describe


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    arguments = arguments_of(original, self, args, kwargs)
    original(self, **arguments | ({"overwrite": False} if role.is_repeating() else {}))


def state_file(original: Any, self: Any) -> str:
    """The chief's has the name that `python` gives it, so that either can reload the other's search."""
    path = original(self)
    return os.path.join(os.path.dirname(path), "tuner0.json") if self.tuner_id == "chief" else str(path)


def save(original: Any, self: Any) -> None:
    if not run.is_searcher:
        original(self)


def save_json(original: Any, path: Any, content: Any) -> Any:
    if not (local := names.local_path(path)):
        return original(path, content)
    written: list[Any] = []
    aside.write_aside(local, lambda pending: written.append(original(pending, content)))
    return written[0]


def has_chief(original: Any) -> bool:
    return not role.state().is_over and bool(original())


def search(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if role.begin() and run.is_searcher:
        self.tuner_id, searcher = role.tuner_id(role.search().searcher), Searcher()
        searcher.files.left_out = (Path(os.path.realpath(self.project_dir)),)
        self.oracle = _Client(self, searcher)
        searcher.work(lambda: original(self, *args, **kwargs))
    return original(self, *args, **kwargs)


def connect(original: Any, self: Any, oracle: Any) -> None:
    """gRPC would send even a call to this machine through `http_proxy`."""
    direct = [role.search().address, os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")]  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, direct))  # noqa: SIM112
    original(self, oracle)


class _Client:
    """Around a searcher's `OracleClient`. Values and messages go by our line, as KerasTuner's own format alters them."""

    def __init__(self, tuner: Any, searcher: Searcher) -> None:
        self._tuner, self._client, self._searcher = tuner, tuner.oracle, searcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def create_trial(self, tuner_id: str) -> Any:
        trial, files = self._client.create_trial(tuner_id), self._searcher.files
        if trial.status == "IDLE":
            time.sleep(IDLE_PAUSE)
        elif trial.status == "RUNNING":
            given = self._searcher.ask({"type": "values", "trial": trial.trial_id})
            trial.hyperparameters = type(trial.hyperparameters).from_config(given["values"])
            if (earlier := trial.hyperparameters.values.get("tuner/trial_id")) is not None:  # Hyperband trains it on
                files.fetch(earlier, self._tuner.get_trial_dir(earlier))
            files.watch(trial.trial_id, self._tuner.get_trial_dir(trial.trial_id))
            self._searcher.begin_trial(f"{trial.trial_id} {given['retries']}")
        return trial

    def end_trial(self, trial: Any) -> None:
        self._searcher.files.send()
        ending = {"trial": trial.trial_id, "values": trial.hyperparameters.get_config(), "message": trial.message}
        self._searcher.ask({"type": "ending", **ending})
        self._client.end_trial(trial)


def serve(original: Any, oracle: Any) -> None:
    if role.state().earlier == "over":
        role.end()
        return
    chief, port = Chief(), role.ports()[1]
    trials = _Trials(oracle, chief)
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    protos.get_service_grpc().add_OracleServicer_to_server(OracleServicer(trials), server)
    role.free_port(port)
    server.add_insecure_port(endpoint(chief.bind_address(), port))
    chief.fence(port)
    server.start()
    chief.serve(trials, "KerasTuner")
    server.stop(0).wait()


class _Trials:
    """See `chief.Trials`. It is also the oracle, as KerasTuner's server sees it."""

    def __init__(self, oracle: Any, chief: Chief) -> None:
        self._oracle, self._chief = oracle, chief
        self._endings: dict[str, Message] = {}
        self._is_exhausted = False
        # After a reload. The saved list may hold a trial that had just ended, and lack one that had just begun.
        oracle._retry_queue = [name for name, one in oracle.trials.items() if one.status in ("RUNNING", "INVALID")]
        if hasattr(oracle, "_ordered_ids") and not oracle._populate_next:
            self._recall_grid()

    def _recall_grid(self) -> None:
        """GridSearch does not save how far it has come, and would end here."""
        oracle = self._oracle
        values = {name: one.hyperparameters.values for name, one in oracle.trials.items()}
        for name in sorted(values, key=functools.cmp_to_key(lambda a, b: oracle._compare(values[a], values[b]))):
            oracle._ordered_ids.insert(name)
            oracle._populate_next.append(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._oracle, name)

    def create_trial(self, tuner_id: str) -> Any:
        with self._chief.lock:
            if not self._chief.error and tuner_id in map(role.tuner_id, self._chief.present):
                try:
                    trial = self._oracle.create_trial(tuner_id)
                except Exception as error:
                    self._chief.error = describe(error)
                else:
                    # What a killed searcher has reported belongs to weights that are about to be replaced.
                    trial.metrics, trial.score = type(trial.metrics)(), None
                    self._is_exhausted |= trial.status == "STOPPED"
                    if trial.status != "STOPPED":
                        return trial
                    if self._oracle.ongoing_trials:  # it stays, in case the searcher of one of those is lost
                        return Trial(self._oracle.get_space(), status="IDLE")
            return Trial(self._oracle.get_space(), status="STOPPED")

    def end_trial(self, trial: Any) -> None:
        with self._chief.lock:
            if not (ending := self._endings.pop(trial.trial_id, None)):  # its searcher has been given up
                return
            trial.hyperparameters = type(trial.hyperparameters).from_config(ending["values"])
            trial.message = ending["message"]
            try:
                self._oracle.end_trial(trial)
                self._oracle.save()  # its own call comes while the trial is still listed as running
            except Exception as error:
                self._chief.error = self._chief.error or describe(error)

    def answer(self, searcher: int, request: Message) -> Message:
        name = request["trial"]
        if request["type"] == "ending":
            self._endings[name] = request
            return {}
        values = self._oracle.trials[name].hyperparameters.get_config()
        return {"values": values, "retries": self._oracle._run_times.get(name, 0)}

    def release(self, searcher: int) -> None:
        if trial := self._oracle.ongoing_trials.pop(role.tuner_id(searcher), None):
            self._endings.pop(trial.trial_id, None)
            self._oracle._retry_queue.append(trial.trial_id)

    def is_over(self) -> bool:
        return self._is_exhausted and not self._oracle.ongoing_trials and not self._oracle._retry_queue

    def folder(self, trial: str) -> str:
        return str(self._oracle._get_trial_dir(self._oracle.trials[trial].trial_id))
