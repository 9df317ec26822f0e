"""What cluster.yaml can say. A key is one field here: reading, line numbers and suggestions follow from it."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_serializer, model_validator

from tflaunch.config import fields as kinds
from tflaunch.config import kubernetes as kube
from tflaunch.config.fields import LocalPath, LocatedError, Options, Section, Text, WorkerCount, count, parsed
from tflaunch.config.hosts import MAX_HOSTS, check_address, expand, split_target
from tflaunch.config.recipe import AUTO
from tflaunch.config.values import MAX_SEED, MAX_WORKERS, quoted


class HostEntry(Section):
    host: Text
    address: Annotated[str, parsed(check_address)] | None = None
    workers: WorkerCount | None = None
    gpus: kinds.Gpus | None = None
    python: Text | None = None
    spare: bool = False


class Ssh(Section):
    config: LocalPath | None = None
    options: Options = Field(default_factory=dict)


class Recovery(Section):
    max_restarts: Annotated[int, count(0)] | None = None
    min_workers: WorkerCount | None = None
    hang_timeout: kinds.Duration | None = None


class Checkpointing(Section):
    every: kinds.Interval | None = None
    keep: Annotated[int, count(1)] | None = None
    dir: Annotated[LocalPath | None, kinds.TILDE_IS_HOME] = None


class Slurm(Section):
    partition: Text | None = None
    nodes: Annotated[int, count(1, MAX_HOSTS)] | None = None
    time: Text | None = None
    options: Options = Field(default_factory=dict)


class Kubernetes(Section):
    image: Annotated[str, parsed(kube.check_image)] | None = None
    namespace: Annotated[str, parsed(kube.check_namespace)] | None = None
    volume_claim: Annotated[str, parsed(kube.check_object_name)] | None = None
    context: Text | None = None
    cpu: Annotated[str, parsed(kube.check_cpu)] | None = None
    memory: Annotated[str, parsed(kube.check_memory)] | None = None
    gpus: Annotated[int, count(0, 1)] | None = None  # a worker has one device
    user: Annotated[int, count(1, 2**31 - 1)] | None = None
    node_selector: Annotated[Options, AfterValidator(kube.check_labels)] | None = None
    pull_secret: Annotated[str, parsed(kube.check_object_name)] | None = None
    tolerations: kube.Tolerations | None = None
    runtime_class: Annotated[str, parsed(kube.check_object_name)] | None = None

    @model_serializer(mode="wrap")
    def _as_first_released(self, dump: Callable[["Kubernetes"], dict[str, Any]]) -> dict[str, Any]:
        """A sweep goes on only with the settings that it stored, so later keys appear only once they are used."""
        return {key: value for key, value in dump(self).items() if value or key not in ("tolerations", "runtime_class")}


_NAME_ALONE = BeforeValidator(lambda entry: {"host": entry} if isinstance(entry, str) else entry)


class Spec(Section):
    name: kinds.Name | None = None
    workers: WorkerCount | None = None
    cores: Annotated[int, count(1)] | None = None
    gpus: kinds.Gpus | None = None
    seed: Annotated[int, count(0, MAX_SEED)] | None = None
    raw: bool = False
    input: kinds.Input | None = None
    guard: bool = True
    gradient_check: bool = True
    local_batchnorm: bool = False
    allow_untested_keras: bool = False
    collectives: kinds.Collectives | None = None
    shares: kinds.Shares | None = None
    compress: kinds.Compress | None = None
    hosts: Annotated[list[Annotated[HostEntry, _NAME_ALONE]], kinds.ONE_OR_MANY] = Field(default_factory=list)
    ssh: Ssh = Field(default_factory=Ssh)
    python: Text | None = None
    local_python: kinds.LocalProgram | None = None
    include: Annotated[list[LocalPath], kinds.ONE_OR_MANY] = Field(default_factory=list)
    max_upload: kinds.Size | None = None
    workdir: Annotated[kinds.PathText | None, kinds.TILDE_IS_HOME] = None
    ports: kinds.PortRange | None = None
    env: kinds.Env = Field(default_factory=dict, repr=False)
    setup: kinds.Setup | None = None
    recovery: Recovery = Field(default_factory=Recovery)
    checkpoint: Checkpointing = Field(default_factory=Checkpointing)
    slurm: Annotated[Slurm | None, kinds.NONE_IF_EMPTY] = None
    kubernetes: Annotated[Kubernetes | None, kinds.NONE_IF_EMPTY] = None

    @field_validator("hosts")
    @classmethod
    def _expand_hosts(cls, entries: list[HostEntry]) -> list[HostEntry]:
        hosts: dict[tuple[str, int], HostEntry] = {}
        for index, entry in enumerate(entries):
            for host in _expand_entry(entry, index):
                _, hostname, port = split_target(host.host)
                machine = hostname.lower(), port or 22
                if machine in hosts:
                    advice = 'List it once, and give it "workers" to run several.'
                    raise LocatedError(f"{quoted(hostname)} is listed twice. {advice}", index)
                hosts[machine] = host
            if len(hosts) > MAX_HOSTS:
                raise LocatedError(f"this makes more than {MAX_HOSTS} hosts. List fewer.", index)
        if hosts and all(host.spare for host in hosts.values()):
            raise ValueError('every host is a spare, so none would train. Remove "spare" from at least one.')
        if sum(host.workers or 1 for host in hosts.values() if not host.spare) > MAX_WORKERS:
            raise ValueError(f"the hosts add up to more than {MAX_WORKERS} workers. Lower their counts.")
        return list(hosts.values())

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "Spec":
        fewest = self.recovery.min_workers
        if fewest and self.workers and fewest > self.workers:
            message = f'{fewest} is more than "workers", which is {self.workers}. Lower it, or raise "workers".'
            raise LocatedError(message, "recovery", "min_workers")
        places = [key for key in ("hosts", "slurm", "kubernetes") if getattr(self, key)]
        if len(places) > 1:
            raise LocatedError(f'this and "{places[0]}" both say where the workers run. Keep one.', places[1])
        if self.setup == AUTO and (self.slurm or self.kubernetes):
            source = "Slurm's nodes use this machine's environment" if self.slurm else "Pods use what their image holds"
            raise LocatedError(f'"auto" builds environments on SSH hosts only. {source}, so remove this line.', "setup")
        return self


def _expand_entry(entry: HostEntry, index: int) -> list[HostEntry]:
    try:
        targets = expand(entry.host)
    except ValueError as error:
        raise LocatedError(str(error), index, "host") from None
    if entry.address and len(targets) > 1:
        raise LocatedError(f"{len(targets)} hosts cannot share one address. Give each its own entry.", index, "address")
    return [entry.model_copy(update={"host": target}, deep=True) for target in targets]
