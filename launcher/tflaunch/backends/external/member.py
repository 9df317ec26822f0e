"""This machine's part in the group. What runs here is decided here: the leader only says when."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.output import Output
from tflaunch.config import placement
from tflaunch.supervisor import launches
from tflaunch.supervisor.connection import Connection, Context
from tflaunch.wire.protocol import Message, Training, WorkerSettings

PORT_TIME = 8.0  # the worker of a killed predecessor on this machine may hold the port for a few seconds
_PASSED_ON = ("tell", "stack", "clear", "ping")


class Member:
    def __init__(self, context: Context, cluster: Cluster, output: Output, emit: Callable[[Message], None]) -> None:
        self._context, self._cluster, self._output, self._emit = context, cluster, output, emit
        self._order: Message | None = None
        self.ready: Message | None = None
        self.attempt: int | None = None  # while it has a worker
        self.is_lost = self._port_is_taken = False
        self._ordered_at = 0.0
        self._agent = Connection(context, context.config.hosts[0], self._receive)

    def send(self, order: Message) -> None:
        if order["type"] == "launch":
            self._order, self.attempt, self._ordered_at = order, order["attempt"], time.monotonic()
            self._reserve()
        elif order["type"] in _PASSED_ON:
            if order["type"] == "clear":
                self._order, self._port_is_taken = None, False
            self._agent.send(order)
            if self._port_is_taken:
                self._reserve()

    def _reserve(self) -> None:
        port, self._port_is_taken = self._cluster.address(self._cluster.rank)[1], False
        self._agent.send({"type": "reserve", "attempt": self.attempt, "count": 1, "range": [port, port]})

    def close(self, deadline: float = 0.0) -> None:
        self._agent.close()
        self._agent.link.wait(deadline)
        self._output.finish()

    def _receive(self, message: Message) -> None:
        type = message["type"]
        if type == "ports":
            if self._order and self._order["attempt"] == message["attempt"]:
                self._launch(self._order)
            return
        if type == "ready":
            neighbours, host = self._cluster.neighbours, self._agent.host
            shares = placement.divide(host, self._agent.machine, len(neighbours), self._context.config.cores)
            self._share = shares[neighbours.index(self._cluster.rank)]
            facts = {key: message[key] for key in ("versions", "addresses")}
            message = self.ready = {"type": "ready", "gpu": self._share.gpu, **facts}
        elif type == "cleared":
            self.attempt = None
            self._output.finish()
        elif type == "lost":
            self.attempt, self.is_lost = None, True
        elif type == "unusable" and message["reason"].startswith("ports:"):
            if not self._order or time.monotonic() - self._ordered_at < PORT_TIME:
                self._port_is_taken = bool(self._order)  # tried again with each ping
                return
            message = {**message, "reason": "another program has its port"}
        self._emit(message)

    def _launch(self, order: Message) -> None:
        context, cluster, facts = self._context, self._cluster, self._agent.facts
        given = {key: order[key] for key in ("launch", "expected_step", "peers", "nccl", "history", "trackers")}
        settings = WorkerSettings(facts["run_dir"], facts["checkpoint_dir"], secret_keys=list(context.env), **given)
        settings = replace(settings, training=Training(**order["training"]))
        seat = launches.Seat(cluster.rank, self._agent.host, 0, self._share)
        launch = launches.launch_message(order["attempt"], [seat], cluster.endpoints, settings, context.config.raw)
        launch["workers"][0]["env"]["TF_CONFIG"] = cluster.tf_config()
        self._output.begin(order["attempt"])
        self._agent.send(launch)
