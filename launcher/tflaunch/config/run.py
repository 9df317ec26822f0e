"""A run's settings once flags, spec and defaults are merged. Stored with the run, for the supervisor and `restart`."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tflaunch.wire import targets
from tflaunch.wire.settings import Search, Training

FORMAT = 1
LOCALHOST = "localhost"
JOIN_SECRET_VARIABLE = "TFLAUNCH_JOIN_SECRET"  # by which the ranks of `tflaunch worker` know each other


@dataclass(frozen=True)
class Share:
    threads: int
    cpus: list[int]  # empty where the worker is not pinned
    gpu: str | None
    card: str | None = None


@dataclass
class HostConfig:
    name: str
    python: str
    workers: int | None = None
    gpus: list[int] | None = None  # None takes all that the host has
    address: str | None = None
    spare: bool = False
    cores: int | None = None  # where a scheduler has given only some of the host's
    seats: list[Share] = field(default_factory=list)  # where the run has only these, beside other runs

    @property
    def is_local(self) -> bool:
        return self.name == LOCALHOST


@dataclass
class Remote:
    """How hosts are reached and prepared."""

    workdir: str = "~/tflaunch"
    setup: str | None = None
    include: list[str] = field(default_factory=list)
    max_upload: int = 2**29
    ssh_config: str | None = None
    ssh_options: dict[str, str] = field(default_factory=dict)


@dataclass
class RunConfig:
    """The values of the environment are not here, as they may be secrets."""

    script: str
    args: list[str]
    project: str
    hosts: list[HostConfig]
    name: str | None = None
    workers: int | None = None  # None gives one per GPU, else one per host
    cores: int | None = None
    raw: bool = False
    min_workers: int | None = None
    max_restarts: int | None = None
    hang_timeout: float | None = None
    checkpoint_dir: str | None = None
    ports: tuple[int, int] | None = None
    token: str = ""  # tells this run's folder on a host from that of an older run of the same name
    generation: int = 0  # counts `restart --fresh`
    scheduler: str | None = None  # "slurm" or "kubernetes", to which the run is handed
    scheduler_settings: dict[str, Any] = field(default_factory=dict)  # its section of the spec
    in_allocation: bool = False  # the hosts are the nodes of the Slurm job in which the supervisor runs
    external: bool = False  # each worker is a `tflaunch worker` that another system has started
    own_folder: bool = False  # whether it works in a `Workspace`, and not in the project
    has_new_args: bool = False  # whether the user wants checkpoints taken up that other arguments have made
    search: Search | None = None
    remote: Remote = field(default_factory=Remote)
    training: Training = field(default_factory=Training)

    @property
    def run_id(self) -> str:
        return f"{self.name}-{self.token}"

    @property
    def has_remote_hosts(self) -> bool:
        """Hosts behind SSH, which share no files with the supervisor."""
        return not (self.in_allocation or self.external or all(host.is_local for host in self.hosts))

    @property
    def is_searcher(self) -> bool:
        return bool(self.search and self.search.searcher)

    @property
    def own_script(self) -> str:
        """In a folder of its own, a run must use its own copy, since a script may write beside itself."""
        is_inside = self.own_folder and Path(self.script).is_relative_to(self.project)
        return os.path.relpath(self.script, self.project) if is_inside else self.script

    def script_digest(self) -> str:
        """Of the script as it is now. Empty if it cannot be read."""
        with suppress(OSError):
            return hashlib.sha256(b"".join(map(Path.read_bytes, targets.files(self.script, self.project)))).hexdigest()
        return ""

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()
