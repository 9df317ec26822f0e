"""All that passes between the supervisor and one host, apart from decisions: files, logs and checkpoint copies."""

from __future__ import annotations

import base64
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch import text
from tflaunch.config import placement
from tflaunch.config.placement import Machine
from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.store import mirror, transfer
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor.collecting import Collector
from tflaunch.transports import slurm, ssh
from tflaunch.transports.link import LOCAL, Link, Loss, Route
from tflaunch.transports.shipment import Shipment
from tflaunch.wire import messages, reports
from tflaunch.wire.channel import Poller

PING_INTERVAL = 1.0
AGENT_EXIT_TIME = 5.0
PROGRESS_INTERVAL = 3.0
_MISSING = re.compile(
    "(?i)no such file|not ?found|not find|not exist|no module|no files|(cannot|unable to) (open|read)"
)

# What a connection does not handle itself.
Received = messages.News | messages.HostReady | messages.Answer | reports.BoardLine


@dataclass
class Context:
    """What all of a run's connections share."""

    poller: Poller
    paths: RunPaths
    config: RunConfig
    env: dict[str, str]
    launch: int
    shipment: Shipment | None
    describe: bool = False  # whether even a local host is asked for its versions and resources
    sending: set[Connection] = field(default_factory=set)  # those with something in their outbox

    @property
    def checkpoints(self) -> Path:
        given = self.config.checkpoint_dir
        return Path(given) if given and os.path.isdir(given) else self.paths.checkpoints

    def pump(self) -> bool:
        """Send some of what waits to be sent. True if more could go at once."""
        more = False
        for connection in list(self.sending):
            more |= connection.outbox.pump()
            if not connection.outbox.streams:
                self.sending.discard(connection)
        return more

    def route(self, host: HostConfig) -> Route:
        if host.is_local:
            return LOCAL
        return slurm.route(host) if self.config.in_allocation else ssh.route(host, self.config.remote)


class Connection:
    facts: messages.HostReady  # once `ready_at` is set

    def __init__(self, context: Context, host: HostConfig, emit: Callable[[Received], None]) -> None:
        self.context, self.host, self._emit = context, host, emit
        self.ready_at: float | None = None
        self.has_answered = False
        config, paths = context.config, context.paths
        self.link = Link(context.poller, context.route(host), paths.agent_log(host.name), self._receive, self._lost)
        self.send = self.link.send
        self.outbox = transfer.Outbox(self.link.channel, lambda: context.sending.add(self))
        keep = config.training.checkpoint_keep
        self.mirror = mirror.Mirror(context.checkpoints, keep, self.send, self.outbox.add, self._warn)
        self.collector = Collector(paths, host.name, emit)
        scheduled = config.in_allocation or config.external
        order: messages.ConfigureOrder = {
            "type": "configure",
            "host": host.name,
            "run_id": config.run_id,
            "run_dir": str(paths.root),
            "project": config.project,
            "python": host.python,
            "argv": [config.own_script, *config.args],
            "env": context.env,
            "seed": config.training.seed,
            "raw": config.raw,
            "launch": context.launch,
            "checkpoint_dir": config.checkpoint_dir,
            "keep": keep,
            "describe": config.has_remote_hosts or scheduled or context.describe,
            "scheduled": scheduled,
            # The pipe of this machine's agent closes if we end, so to that one silence can only be a pause.
            "patient": host.is_local and not config.external,
            "cores": host.cores,
            "own_folder": config.own_folder,
            "is_search": bool(config.search),
            "is_searcher": config.is_searcher,
        }
        if (shipment := context.shipment) and not host.is_local:
            order["argv"] = [shipment.script, *config.args]
            order["workdir"], order["setup"] = config.remote.workdir, config.remote.setup
            order["folder"] = f"{config.generation}-{re.sub(r'[^A-Za-z0-9.-]', '_', host.name)}"
            order["shipment"] = {"key": shipment.key, "project": shipment.project, "files": shipment.files}
        self.send(order)

    @property
    def machine(self) -> Machine:
        return Machine(**self.facts["machine"])

    @property
    def needs_copies(self) -> bool:
        return bool(self.ready_at) and not self.facts["shares_checkpoints"]

    @property
    def versions(self) -> dict[str, str | None]:
        return self.facts.get("versions", {})

    def _lost(self, loss: Loss) -> None:
        self._emit({"type": "lost" if loss.passing else "unusable", "reason": loss.reason, "check": loss.check})

    def _warn(self, message: str, level: str = "warning") -> None:
        self._emit({"type": "notice", "message": message, "level": level})

    def _receive(self, message: messages.FromAgent) -> None:
        self.has_answered = True
        match message["type"]:
            case "offer" | "want" | "blob" | "seal" | "taken":
                self.mirror.handle(message)
            case "need":
                self.outbox.add(self._upload(message["names"]))
            case "log":
                self._append_log(message)
            case "run_file" | "work_file":
                self.collector.store(message)
            case "gone":
                self.collector.remove(message["keys"])
            case "fetch_end":
                self.collector.finish(message)
            case "ready":
                self.facts, self.ready_at = message, time.time()
                if missing := placement.missing_gpus(self.host, self.machine):
                    self._emit({"type": "unusable", "check": "gpus", "reason": f"it {missing}. Correct its `gpus`"})
                else:
                    self._emit(message)
            case _:
                if self.context.shipment and not self.host.is_local:
                    self._translate(message, self.context.shipment)
                elif message["type"] == "file" and self.context.config.own_folder:
                    message["path"] = self._as_kept(message["path"])
                self._emit(message)

    def _upload(self, names: list[str]) -> Iterator[messages.Order]:
        shipment = self.context.shipment
        assert shipment
        total, sent, told = sum(shipment.files[name][0] for name in names), 0, time.monotonic()
        # A log in the project may grow meanwhile. That matters only where several hosts train on the same files.
        must_agree = len(self.context.config.hosts) > 1 and not self.context.describe
        if names:
            self._warn(f"{self.host.name}: sending {text.plural(len(names), 'file')} ({text.size(total)})", "info")
        for name in names:
            try:
                for chunk in _file_chunks(shipment, name, must_agree):
                    yield {"type": "file", **chunk}
                    sent += len(chunk["data"]) * 3 // 4
                    if time.monotonic() - told > PROGRESS_INTERVAL:
                        told = time.monotonic()
                        self._warn(f"{self.host.name}: sent {text.size(sent)} of {text.size(total)}", "info")
            except (OSError, ValueError) as error:
                if isinstance(error, FileNotFoundError) and not must_agree:
                    continue
                reason = f"{name} has changed here since the run began, so it would get other files than the rest. "
                self._emit(
                    {"type": "unusable", "check": "files", "reason": reason + "`tflaunch restart` takes the change"}
                )
                return
        yield {"type": "shipped"}

    def _append_log(self, message: messages.LogChunk) -> None:
        path = self.context.paths.worker_log(int(message["attempt"]), int(message["rank"]))
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            with open(path, "ab") as log:
                log.write(base64.b64decode(message["data"]))

    def _as_kept(self, path: str) -> str:
        """Where the user finds a file of this host's once the run has ended."""
        paths = self.context.paths
        folders = [(self.facts["run_dir"], paths.root), (self.facts["project"], paths.outputs)]
        for there, here in sorted(folders, key=lambda pair: -len(pair[0])):  # either may lie inside the other
            if Path(path).is_relative_to(there):
                return str(here / Path(path).relative_to(there))
        return f"{self.host.name}:{path}" if self.context.shipment and not self.host.is_local else path

    def _translate(self, message: Received, shipment: Shipment) -> None:
        """Make a message speak of a remote host's files as the user knows them."""
        if message["type"] == "file":
            message["path"] = self._as_kept(message["path"])
        elif message["type"] == "error" or message["type"] == "exited":
            # A script that exits by itself has printed its reason.
            lines = [str(message.get("message", "")), *message["tail"].splitlines()[-6:]]
            if said := "\n".join(line for line in lines if _MISSING.search(line) and not line.startswith(" ")):
                message["missing"] = shipment.explain_missing(said, self.facts["project"])


def close_all(connections: Collection[Connection], patience: float = AGENT_EXIT_TIME) -> None:
    """Hang up, and kill each agent that has never answered or does not exit in time."""
    deadline = time.monotonic() + patience
    for connection in connections:
        connection.context.sending.discard(connection)
        connection.mirror.close()
        connection.collector.close()
        connection.link.close()
    for connection in connections:
        connection.link.wait(deadline if connection.has_answered else 0.0)


def version_mismatch(ours: Mapping[str, str | None], reference: str, theirs: Mapping[str, str | None]) -> str | None:
    """Why a host does not fit the reference host. Other versions may compute, or talk, differently."""
    for package in ("TensorFlow", "Keras"):
        if ours.get(package) != theirs.get(package):
            other = f"{reference} has {theirs.get(package)}"
            return f"it has {package} {ours.get(package)}, and {other}. Install the same version on every host"
    return None


def _file_chunks(shipment: Shipment, name: str, must_agree: bool) -> Iterator[messages.FileChunk]:
    size, changed, mode = shipment.files[name]
    if name in shipment.sources:
        yield {"name": name, "offset": 0, "data": transfer.pack(shipment.sources[name]), "last": True, "mode": mode}
        return
    stat = shipment.path(name).stat()
    if must_agree and (stat.st_size, stat.st_mtime_ns) != (size, changed):
        raise ValueError(name)
    yield from transfer.chunks(shipment.path(name), name)
