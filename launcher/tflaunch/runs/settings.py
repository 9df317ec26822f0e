"""Merging flags, the spec and defaults into a run's settings. A flag beats the spec, and the spec beats a default."""

import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tflaunch.agent import machine
from tflaunch.backends import registry
from tflaunch.config import placement, values
from tflaunch.config.load import load_spec
from tflaunch.config.model import HostEntry, Spec
from tflaunch.config.recipe import AUTO
from tflaunch.config.run import LOCALHOST, HostConfig, Remote, RunConfig
from tflaunch.errors import UsageError, value_of
from tflaunch.runs import checking, interpreter, recipes
from tflaunch.runs.flags import Flags
from tflaunch.store import stored
from tflaunch.store.paths import RunPaths
from tflaunch.transports import shipment, slurm
from tflaunch.wire import targets
from tflaunch.wire.settings import Training

T = TypeVar("T")

_RESERVED = ("TF_CONFIG", "TFLAUNCH_RANK", "TFLAUNCH_WORLD_SIZE", "TFLAUNCH_ATTEMPT", "TFLAUNCH_RUN_DIR")


def find_spec(path: Path | None) -> Spec:
    default = Path("cluster.yaml")
    return load_spec(path or default) if path or os.path.lexists(default) else Spec()


def given_seed(flags: Flags, spec: Spec) -> int | None:
    return spec.seed if flags.seed is None else flags.seed


def resolve(flags: Flags, *, local: bool = False, spec: Spec | None = None) -> tuple[RunConfig, dict[str, str]]:
    """The settings, and the environment, which is kept apart because it may hold secrets."""
    spec = spec or find_spec(flags.cluster)
    env = {**spec.env, **dict(map(_variable, flags.env or []))}
    for key in env.keys() & _RESERVED:
        raise UsageError(f"tflaunch sets {key} for each worker, so it cannot be given. Remove it.")
    gpus, seed = _parse("--gpus", values.parse_gpus, flags.gpus), given_seed(flags, spec)
    python = (
        interpreter.choose(flags.python)
        if flags.python is not None
        else interpreter.choose(spec.local_python, "the spec's local_python")
    )
    here = HostConfig(LOCALHOST, python, gpus=gpus)
    # The spec's GPUs are those of the machines that it names, and `verify` runs here whatever those are.
    is_elsewhere = spec.hosts or (local and (spec.slurm or spec.kubernetes))
    if gpus is None and (not is_elsewhere or (local and spec.gpus == [])):
        here.gpus = spec.gpus
    script, project = _place(flags.script)
    config = RunConfig(
        script=script,
        args=flags.args or [],
        project=project,
        hosts=[here] if local or not spec.hosts else [_host(entry, spec, here) for entry in spec.hosts],
        ports=spec.ports,
        remote=remote_settings(spec),
        name=_parse("--name", values.check_name, flags.name) or spec.name,
        workers=flags.workers or spec.workers,
        cores=flags.cores or spec.cores,
        raw=flags.raw or spec.raw,
        min_workers=flags.min_workers or spec.recovery.min_workers,
        max_restarts=spec.recovery.max_restarts if flags.max_restarts is None else flags.max_restarts,
        hang_timeout=_parse("--hang-timeout", values.parse_duration, flags.hang_timeout) or spec.recovery.hang_timeout,
        checkpoint_dir=os.path.abspath(flags.checkpoint_dir) if flags.checkpoint_dir else spec.checkpoint.dir,
        training=Training(
            seed=secrets.randbelow(2**31) if seed is None else seed,
            cpus=len(machine.cpus()),
            checkpoint_every=_parse("--checkpoint-every", values.parse_interval, flags.checkpoint_every)
            or spec.checkpoint.every,
            checkpoint_keep=flags.checkpoint_keep or spec.checkpoint.keep or Training.checkpoint_keep,
            input=_parse("--input", values.parse_input, flags.input) or spec.input or Training.input,
            guard=spec.guard and not flags.no_guard,
            gradient_check=spec.gradient_check and not flags.no_gradient_check,
            sync_batchnorm=not (flags.local_batchnorm or spec.local_batchnorm),
            allow_untested_keras=flags.allow_untested_keras or spec.allow_untested_keras,
            collectives=_parse("--collectives", values.parse_collectives, flags.collectives)
            or spec.collectives
            or Training.collectives,
            shares=_parse("--shares", values.parse_shares, flags.shares) or spec.shares or Training.shares,
            compress=_parse("--compress", values.parse_compress, flags.compress) or spec.compress or Training.compress,
        ),
    )
    if not local:
        with value_of("--shares" if flags.shares else "the spec's shares"):
            config.workers = values.count_shares(config.training.shares, config.workers)
        _choose_scheduler(config, spec)
    if here.gpus and not config.scheduler and any(host.is_local for host in config.hosts):
        _check_gpus("the spec's gpus" if gpus is None else "--gpus", here, env)
    if spec.setup == AUTO:
        config.remote.setup = _recipe(config, spec, here) if config.has_remote_hosts else None
    if flags.min_workers and config.workers and flags.min_workers > config.workers:
        raise UsageError(f"--min-workers {flags.min_workers} is more than the {config.workers} workers of the run.")
    _check_files(config, env)
    return config, env


def _place(script: str) -> tuple[str, str]:
    """The script and the project. A notebook works in its own folder, which the project must therefore hold."""
    path = Path(os.path.abspath(script))
    if targets.kind(script) == "notebook" and not path.is_relative_to(os.getcwd()):
        return str(path), str(path.parent)
    return script, os.getcwd()


def _recipe(config: RunConfig, spec: Spec, here: HostConfig) -> str:
    python = next((host for host in config.hosts if host.is_local), here).python
    return recipes.make(config, python, [entry.host for entry in spec.hosts if entry.python or spec.python]).encode()


def _choose_scheduler(config: RunConfig, spec: Spec) -> None:
    name = next((name for name in registry.BACKENDS if getattr(spec, name)), None)
    backend = registry.named(name)
    if slurm.in_allocation() and not spec.hosts and (not backend or backend.IN_ALLOCATION):
        if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            advice = "Run it once, without srun: it uses all nodes."
            raise UsageError(f"srun has started several copies of tflaunch. {advice}")
        config.in_allocation, config.hosts = True, slurm.nodes(config.hosts[0])
    elif name and backend:
        config.scheduler, config.scheduler_settings = name, getattr(spec, name).model_dump()
        config.in_allocation = backend.IN_ALLOCATION


def for_restart(paths: RunPaths, workers: int | None) -> RunConfig:
    """The stored settings, if the run can be continued from here."""
    config = recipes.renewed(stored.config(paths))
    if config.external:
        raise UsageError(f"{config.name} was started by `tflaunch worker`. The same commands continue it.")
    if config.is_searcher:
        raise UsageError(f"{config.name} is a searcher. Continue its search with `tflaunch restart {paths.root.stem}`.")
    if config.in_allocation and not config.scheduler and not slurm.in_allocation():
        raise UsageError(f"{config.name} ran in a Slurm allocation. Get one, as with salloc, and restart it there.")
    _check_files(config, stored.env(paths))
    return replace(config, workers=workers or config.workers)


def _check_files(config: RunConfig, env: dict[str, str]) -> None:
    checking.check_target(config, env)
    if config.has_remote_hosts:
        if not shutil.which("ssh"):
            raise UsageError("the spec lists hosts, and there is no `ssh` here. Install the OpenSSH client.")
        shipment.gather(config)


def remote_settings(spec: Spec) -> Remote:
    workdir, max_upload = spec.workdir or Remote.workdir, spec.max_upload or Remote.max_upload
    return Remote(workdir, spec.setup, spec.include, max_upload, spec.ssh.config, spec.ssh.options)


def remote_host(entry: HostEntry, spec: Spec) -> HostConfig:
    python = entry.python or spec.python or "python3"
    gpus = spec.gpus if entry.gpus is None else entry.gpus
    return HostConfig(entry.host, python, entry.workers, gpus, entry.address, entry.spare)


def _host(entry: HostEntry, spec: Spec, here: HostConfig) -> HostConfig:
    host = remote_host(entry, spec)
    if host.is_local:
        host.python = interpreter.choose(entry.python, "the spec's python") if entry.python else here.python
        host.gpus = host.gpus if here.gpus is None else here.gpus
    elif here.gpus == []:  # `--gpus none` hides every accelerator
        host.gpus = []
    return host


def _parse(flag: str, parse: Callable[[str], T], given: str | None) -> T | None:
    with value_of(flag):
        return None if given is None else parse(given)


def _variable(given: str) -> tuple[str, str]:
    key, has_value, value = given.partition("=")
    _parse("--env", values.check_env_key, key)
    if not has_value and key not in os.environ:
        advice = f"Set it, or write {key}=VALUE."
        raise UsageError(f"--env {key}: it is not set here, so there is nothing to forward. {advice}")
    return key, value if has_value else os.environ[key]


def _check_gpus(source: str, here: HostConfig, env: dict[str, str]) -> None:
    if missing := placement.missing_gpus(here, machine.inspect({**os.environ, **env})):
        raise UsageError(f"{source}: this machine {missing}.")
