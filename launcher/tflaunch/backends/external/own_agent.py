"""A rank's own agent. What runs on a machine is decided there: the leader only says when."""

import time
from collections.abc import Callable

from tflaunch.backends.external.cluster import Cluster
from tflaunch.backends.external.output import Output
from tflaunch.config import placement
from tflaunch.config.run import Share
from tflaunch.supervisor import launches
from tflaunch.supervisor.connection import Connection, Context, Received, close_all
from tflaunch.wire.messages import RunOrder
from tflaunch.wire.peers import AttemptPlan, FromFollower, PeerReady

PORT_TIME = 8.0  # the worker of a killed predecessor on this machine may hold the port for a few seconds


class OwnAgent:
    _share: Share  # once the agent is ready

    def __init__(
        self, context: Context, cluster: Cluster, output: Output, emit: Callable[[FromFollower], None]
    ) -> None:
        self._context, self._cluster, self._output, self._emit = context, cluster, output, emit
        self._plan: AttemptPlan | None = None
        self.ready: PeerReady | None = None
        self.attempt: int | None = None  # while it has a worker
        self.is_lost = self._port_is_taken = False
        self._ordered_at = 0.0
        self._agent = Connection(context, context.config.hosts[0], self._receive)

    def send(self, order: RunOrder | AttemptPlan) -> None:
        match order["type"]:
            case "launch":
                self._plan, self.attempt, self._ordered_at = order, order["attempt"], time.monotonic()
                self._reserve(order["attempt"])
            case "clear":
                self._plan, self._port_is_taken = None, False
                self._agent.send(order)
            case "tell" | "stack" | "stacks" | "ping":
                self._agent.send(order)
                if self._plan and self._port_is_taken:
                    self._reserve(self._plan["attempt"])

    def _reserve(self, attempt: int) -> None:
        port, self._port_is_taken = self._cluster.address(self._cluster.rank)[1], False
        self._agent.send({"type": "reserve", "attempt": attempt, "count": 1, "range": (port, port)})

    def close(self, patience: float = 0.0) -> None:
        close_all([self._agent], patience)
        self._output.finish()

    def _receive(self, message: Received) -> None:
        cluster, agent = self._cluster, self._agent
        match message["type"]:
            case "ports" | "listening" | "dialed" | "flushed":  # only ports are ever asked for
                if self._plan and self._plan["attempt"] == message["attempt"]:
                    self._output.begin(message["attempt"])
                    shares = {cluster.rank: self._share}
                    launches.send(agent, self._plan, shares, len(cluster.endpoints), lambda _: cluster.tf_config())
                return
            case "ready":
                every = placement.divide(agent.host, agent.machine, len(cluster.neighbours), self._context.config.cores)
                self._share = share = every[cluster.neighbours.index(cluster.rank)]
                self.ready = PeerReady(
                    type="ready",
                    gpu=share.gpu,
                    card=share.card,
                    versions=agent.versions,
                    addresses=message["addresses"],
                    folder_id=message["folder_id"],
                )
                self._emit(self.ready)
                return
            case "board":  # never sent, since no worker here is told of neighbours
                return
            case "cleared":
                self.attempt = None
                self._output.finish()
            case "lost":
                self.attempt, self.is_lost = None, True
            case "unusable" if message["reason"].startswith("ports:"):
                if not self._plan or time.monotonic() - self._ordered_at < PORT_TIME:
                    self._port_is_taken = bool(self._plan)  # tried again with each ping
                    return
                message["reason"] = "another program has its port"
        self._emit(message)
