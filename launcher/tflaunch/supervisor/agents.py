"""The hosts of a run whose supervisor starts an agent on each: here, through SSH or through srun."""

import signal
from collections import Counter
from contextlib import suppress
from functools import partial

from tflaunch.config import placement
from tflaunch.store import checkpoints, stored
from tflaunch.store.journal import JournalWriter
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.store.workspace import Workspace
from tflaunch.supervisor import launches, reachability
from tflaunch.supervisor.connection import Connection, Context, Received, close_all, version_mismatch
from tflaunch.supervisor.conversation import Conversation, Steps
from tflaunch.supervisor.loop import Inbox, Supervisor
from tflaunch.supervisor.policy import state as policy
from tflaunch.supervisor.policy.state import Connect, Disconnect, HostAction, Launch, Outcome, Send, State
from tflaunch.supervisor.recorder import Recorder
from tflaunch.transports import shipment, slurm
from tflaunch.wire.channel import Poller
from tflaunch.wire.events import notice
from tflaunch.wire.messages import RunOrder


def supervisor_of(paths: RunPaths, *, fresh: bool, launch: int | None = None) -> Supervisor:
    """For a stored run. With `launch`, it goes on with the code of an earlier attempt, as an automatic restart does."""
    config, env = stored.config(paths), stored.env(paths)
    if config.in_allocation:
        nodes = slurm.nodes(config.hosts[0])
        if not all(host.seats and host.name in (node.name for node in nodes) for host in config.hosts):
            config.hosts = nodes
    recorder = Recorder(JournalWriter(paths), env.values())
    summary, was_cut_off = recorder.journal.summary, recorder.take_charge(fresh=fresh)
    first, remote = summary.next_attempt, config.has_remote_hosts
    hosts = {
        host.name: policy.HostState(remote and not host.is_local, host.spare, host.workers or len(host.gpus or [0]))
        for host in config.hosts
    }
    limits = policy.Limits(config.max_restarts, config.hang_timeout, config.min_workers)
    state = State(limits, config.workers, hosts, first - 1, plans=dict(summary.plans))
    state.next_is_restart = summary.launched and (launch in (None, first) or was_cut_off)
    files = shipment.gather(config) if remote else None
    context = Context(Poller(), paths, config, env, first if launch is None else launch, files)
    supervisor = Supervisor(context, recorder, AgentHosts(context, summary), state)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: supervisor.post({"type": "stop"}))
    return supervisor


class AgentHosts:
    """See `loop.Hosts`."""

    def __init__(self, context: Context, summary: Summary) -> None:
        self.inbox = Inbox()
        self._context, self._config, self._summary = context, context.config, summary
        self._connections: dict[str, Connection] = {}
        self._conversation: Conversation | None = None
        self._reference: Connection | None = None  # whose versions the other hosts must have
        self._chief: Connection | None = None
        self._networks: dict[tuple[Connection, ...], reachability.Network] = {}
        self._relays: dict[str, dict[str, str]] = {}  # by host: a host for each run folder that gets its board's lines
        self._script_digest = context.config.script_digest()
        is_here = not self._config.has_remote_hosts or any(host.is_local for host in self._config.hosts)
        self._workspace = Workspace(context.paths) if self._config.own_folder and is_here else None
        try:
            if self._workspace:
                self._workspace.open(self._config.project)
        except OSError as error:
            self.inbox.append(("", {"type": "abort", "message": f"cannot make the run's working folder: {error}"}))

    def act(self, action: HostAction, state: State) -> None:
        match action:
            case Send(name, order) if name in self._connections:
                connection = self._connections[name]
                if order["type"] == "collect" or order["type"] == "fetch":
                    order = connection.collector.order(order, connection.facts["folder_id"])
                connection.send(order)
            case Connect(name):
                host = next(host for host in self._config.hosts if host.name == name)
                self._connections[name] = Connection(self._context, host, partial(self._receive, name))
            case Disconnect(name) if name in self._connections:
                close_all([self._connections.pop(name)], patience=0)
                if self._conversation:
                    self._conversation.forget(name)
            case Launch(attempt, placed):
                self._conversation = Conversation(self._launch(attempt, placed), self._connections, attempt)

    def broadcast(self, order: RunOrder) -> None:
        for connection in self._connections.values():
            connection.send(order)

    def attend(self, state: State, now: float) -> None:
        if self._conversation and state.phase == "running":
            self._conversation.advance()

    def is_foreign(self, host: str) -> bool:
        return False

    def close(self, outcome: Outcome | None) -> None:
        close_all(self._connections.values())
        if self._workspace:
            with suppress(OSError):  # the link `outputs` then still leads to the files
                self._workspace.close(self._config.project)

    def _receive(self, name: str, message: Received) -> None:
        match message["type"]:
            case "ready":
                self._admit(self._connections[name])
            case "ports" | "listening" | "dialed" | "flushed":
                if self._conversation:
                    self._conversation.hear(name, message)
            case "board":
                for target in self._connections.keys() & self._relays.get(name, {}).values():
                    self._connections[target].send(message)
            case _:
                self.inbox.append((name, message))
        # A remote chief sends its checkpoints here. Those of a local chief go to another machine.
        if message["type"] == "checkpoint" and self._connections[name].host.is_local:
            for other in [other for other in self._connections.values() if other.needs_copies][:1]:
                other.mirror.push()

    def _admit(self, connection: Connection) -> None:
        host, versions, other = connection.host, connection.versions, self._reference
        if other is None or (other.host.spare and not host.spare and not self._conversation):
            self._reference = connection
            if other and (reason := version_mismatch(other.versions, host.name, versions)):
                self.inbox.append((other.host.name, {"type": "unusable", "reason": reason}))
        elif reason := version_mismatch(versions, other.host.name, other.versions):
            self.inbox.append((host.name, {"type": "unusable", "reason": reason}))
            return
        self.inbox.append((host.name, {"type": "admitted", "slots": placement.slots(host, connection.machine)}))

    def _launch(self, attempt: int, placed: tuple[str, ...]) -> Steps[None]:
        """The steps from the policy's decision to the workers' start: ports, addresses and checkpoints."""
        config, known_step = self._config, self._summary.checkpoint_step
        # Other workers run their sources as first read, but nothing is loaded into a raw one.
        if config.raw and config.script_digest() != self._script_digest:
            reason = f"{config.script} has changed since the run began. `tflaunch restart` takes the edits"
            self.inbox.append(("", {"type": "abort", "message": reason}))
            return
        hosts = {name: self._connections[name] for name in placed}
        assigned = launches.assign(config, placed, {name: host.machine for name, host in hosts.items()})
        ports = yield from reachability.reserve(attempt, Counter(placed), config.ports)
        key = tuple(hosts.values())
        network = self._networks.get(key) or (yield from reachability.survey(attempt, hosts, ports))
        for name, reason in network.problems.items():
            self.inbox.append((name, {"type": "unusable", "reason": reason, "attempt": attempt}))
            return
        self._networks = {key: network}
        checkpoints.mark_void(self._context.checkpoints, self._summary.void_fits)
        yield from self._hand_over(attempt, hosts[placed[0]])
        # The journal also knows of checkpoints that were lost with their host.
        if config.has_remote_hosts and known_step is not None and not checkpoints.scan(self._context.checkpoints):
            known_step = None
            said = "no checkpoint had been copied from the chief's host yet. If that host is lost, training starts over"
            self.inbox.append(("", notice(said)))
        endpoints = [placement.endpoint(network.addresses[name], port) for name in hosts for port in ports[name]]
        seats = [launches.Seat(one.host.name, one.share.gpu, one.share.card) for one in assigned]
        of_ranks = [hosts[one.host.name] for one in assigned]
        folder_ids = [connection.facts["folder_id"] for connection in of_ranks]
        plan = launches.plan(attempt, self._context, self._summary, known_step, network.peers, seats, folder_ids)
        for name, connection in hosts.items():
            neighbours = launches.neighbours_of(connection, of_ranks)
            self._relays[name] = {other.facts["folder_id"]: other.host.name for other in neighbours.values()}
            shares = {one.rank: one.share for one in assigned if one.host is connection.host}
            launches.send(connection, plan, shares, len(endpoints), partial(placement.tf_config, endpoints), neighbours)

    def _hand_over(self, attempt: int, chief: Connection) -> Steps[None]:
        """Give a new chief the newest checkpoints that any host has."""
        others = [name for name, host in self._connections.items() if host.needs_copies]
        if chief is not self._chief and others and (self._context.launch or self._chief):
            yield {name: {"type": "flush", "attempt": attempt} for name in others}
            if chief.needs_copies:
                chief.mirror.push()
                while chief.mirror.is_sending:
                    yield {}
        self._chief = chief
