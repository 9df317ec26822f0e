"""The run's one MultiWorkerMirroredStrategy. It is built at the first op, after the script's own device settings."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib
from tensorflow.python.eager import context

from tflaunch import fence
from tflaunch.worker.core.patching import caller, wrap, wrap_tensorflow
from tflaunch.worker.core.runtime import run

Strategy = tf.distribute.MultiWorkerMirroredStrategy
NONE = distribute_lib._get_default_strategy()

_instance: Any = None
_building = False
_connected = False
_lock = threading.RLock()
_thread = threading.local()


def install() -> None:
    from tflaunch.worker.loops import custom_loops
    from tflaunch.worker.patches import summaries

    tf.random.set_seed(run.settings.training.seed)
    # The supervisor notices failures. TensorFlow's own watchers would hold up the constructor, take over SIGTERM,
    # and abort a worker whose peer has merely finished first.
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
    context.Context.configure_coordination_service = lambda *args, **kwargs: None
    wrap(context.Context, "ensure_initialized", _build_first)
    wrap(context.Context, "_initialize_physical_devices", _assign_devices)
    for cls in (Strategy, tf.distribute.MirroredStrategy):
        cls.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(cls) if _building else connected())
    wrap(Strategy, "__init__", lambda original, *args, **kwargs: original(*args, **kwargs) if _building else None)
    Strategy.__copy__ = Strategy.__deepcopy__ = lambda self, memo=None: self
    Strategy.num_replicas_in_sync = property(
        lambda self: 1 if as_one_process() else self.extended._num_replicas_in_sync
    )
    wrap_tensorflow(
        "distribute", "get_strategy", lambda original: connected() if _script_asks(original()) else original()
    )
    wrap_tensorflow("distribute", "has_strategy", lambda original: original() or asked_by_script())
    custom_loops.install()
    summaries.install()


def _script_asks(current: Any) -> bool:
    return current is not _instance and asked_by_script()


def asked_by_script() -> bool:
    """Keras 3 must see no strategy, and then behaves as in one process. The script sees the real one."""
    package = caller().f_globals.get("__name__", "").partition(".")[0]
    return package not in ("keras", "tf_keras", "tensorflow") and not as_one_process()


def in_scope() -> bool:
    return bool(distribute_lib.has_strategy())


def as_one_process() -> bool:
    return getattr(_thread, "as_one", False)


@contextmanager
def suspended(*, as_one: bool = False) -> Iterator[None]:
    """Leave any strategy scope for a while. With `as_one`, the script's own code sees a single replica too."""
    graph = tf.compat.v1.get_default_graph()
    outer = graph._distribution_strategy_stack, graph._variable_creator_stack, as_one_process()
    graph._distribution_strategy_stack = []
    if outer[0]:
        graph._variable_creator_stack = []
    _thread.as_one = as_one or outer[2]
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack, _thread.as_one = outer


@contextmanager
def outside_trace() -> Iterator[None]:
    """Where a variable can be made without the function that is being traced taking notice."""
    with tf.init_scope(), suspended():
        graph = tf.compat.v1.get_default_graph()
        creators, graph._variable_creator_stack = graph._variable_creator_stack, []
        try:
            yield
        finally:
            graph._variable_creator_stack = creators


def get() -> Any:
    global _instance, _building
    with _lock:
        if _instance is None:
            _building = True
            try:
                with context.eager_mode():
                    _instance = _build()
            finally:
                _building = False
    return _instance


def connected() -> Any:
    """The strategy, once every peer listens. Waiting here lets the supervisor see who waits for whom."""
    global _connected
    strategy = get()
    if not _connected:
        with run.reporter.waiting("peers"):
            for address in _endpoints():
                while not _listens(*address):
                    time.sleep(0.005)
        _connected = True
    return strategy


def _endpoints() -> list[tuple[str, int]]:
    cluster = json.loads(run.launch_env["TF_CONFIG"])["cluster"]
    pairs = (entry.rpartition(":") for job in ("chief", "worker") for entry in cluster.get(job, []))
    return [(host.strip("[]"), int(port)) for host, _, port in pairs]


def _listens(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), timeout=1) as probe:
            return probe.getsockname() != probe.getpeername()
    except OSError:
        return False


def _build() -> Any:
    os.environ["TF_CONFIG"] = run.launch_env["TF_CONFIG"]  # scripts written for a hand launch set their own
    if run.settings.hide_accelerators:
        tf.config.set_visible_devices([], "GPU")
    gpus = tf.config.get_visible_devices("GPU")
    if len(gpus) > 1:
        tf.config.set_visible_devices(gpus[0], "GPU")
    implementation = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementation.NCCL if run.settings.nccl and gpus else implementation.RING
    )
    strategy = Strategy(communication_options=options)
    is_closed = not fence.SUPPORTED  # the agent has said so
    with suppress(OSError):
        is_closed = is_closed or fence.close(_endpoints()[run.rank][1], run.settings.peers)
    if not is_closed:
        run.notice(
            "TensorFlow's port could not be closed to other machines. Use a firewall, or a network that you trust"
        )
    return strategy


def _build_first(original: Any, self: Any) -> None:
    """Collectives cannot be set up once TensorFlow has started."""
    if not self._initialized and run.reporter.is_worker:
        with _lock:
            if not _building:
                get()
    original(self)


def _assign_devices(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """A script that names GPU 0 would put every worker on it. One that hides all GPUs gets its wish."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and "CUDA_VISIBLE_DEVICES" in run.launch_env:
        os.environ["CUDA_VISIBLE_DEVICES"] = run.launch_env["CUDA_VISIBLE_DEVICES"]
    original(self, *args, **kwargs)
