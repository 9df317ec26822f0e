"""From a command to a sweep: the one that it continues, or a new one. Unlike results are never mixed."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from tflaunch.agent import machine
from tflaunch.config import placement, values
from tflaunch.config.run import LOCALHOST, RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs.flags import Flags
from tflaunch.runs.plan import hosts_by_rank
from tflaunch.runs.settings import find_spec, given_seed, resolve
from tflaunch.store import runs, stored
from tflaunch.store.files import locked
from tflaunch.store.locks import Lock
from tflaunch.store.supervision import say_on_stderr
from tflaunch.sweep import grid, record, sources
from tflaunch.sweep.record import Sweep

MAX_NAME_LENGTH = values.MAX_NAME_LENGTH - len(f".{grid.MAX_POINTS}")


@dataclass
class SweepPlan:
    sweep: Sweep
    base: RunConfig
    env: dict[str, str]  # what all points share
    parallel: int | None = 1  # None takes as many points at a time as there is room for
    continues: bool = False
    note: str = ""  # why an earlier sweep of the same grid is not continued

    def config(self, point: grid.Point) -> RunConfig:
        training = replace(self.base.training, seed=self.sweep.seed)
        config = replace(point.configure(self.base), name=self.sweep.run(point).root.name, training=training)
        if self.parallel != 1 and not config.scheduler:
            config.workers = config.workers or 1
        # A sweep that does neither writes in the project, as a loop in a shell would.
        config.own_folder = self.parallel != 1 or self.sweep.parallel > 1 or bool(self.sweep.best)
        return config


@dataclass
class SweepRequest:
    """A command, checked. Its sweep has a name only if the user gave one."""

    wanted: SweepPlan
    has_seed: bool
    new: bool


def request(
    flags: Flags, axes: list[grid.Axis], *, new: bool, parallel: int | None = 1, best: tuple[str, str] | None = None
) -> SweepRequest:
    grid.refuse_fixed(axes, flags.env or [], flags.args or [])
    if flags.name and len(flags.name) > MAX_NAME_LENGTH:
        raise UsageError(f"--name: a sweep's name takes at most {MAX_NAME_LENGTH} characters.")
    points = grid.points(axes)
    varied = points[0].environment
    most = max(point.count("workers") or 0 for point in points)
    given = [*(flags.env or []), *(f"{key}={value}" for key, value in varied.items())]
    spec = find_spec(flags.cluster)
    base, env = resolve(replace(flags, workers=most or None, env=given), spec=spec)
    env = {key: value for key, value in env.items() if key not in varied}
    here = machine.inspect({**os.environ, **env})
    sweep = Sweep(
        name=flags.name or "",
        created=time.time(),
        project=base.project,
        script=os.path.normpath(base.script),
        args=base.args,
        axes=axes,
        seed=base.training.seed,
        sources=sources.digests(base.script),
        options=_options(base),
        variables=sorted(env),
        cores=here.cores,
        demand=[_local_cores(point.configure(base), here, parallel) for point in points],
        best=best,
    )
    return SweepRequest(SweepPlan(sweep, base, env, parallel), given_seed(flags, spec) is not None, new)


def choose(request: SweepRequest) -> SweepPlan:
    """Changes nothing on disk."""
    plan = _by_name(request) if request.wanted.sweep.name else _by_command(request)
    plan.sweep.best = request.wanted.sweep.best or plan.sweep.best
    return plan


@contextmanager
def claim(request: SweepRequest) -> Iterator[SweepPlan]:
    """Choose the sweep, store it, and keep any other command from running it meanwhile."""
    folder = record.sweeps_folder()
    with cannot(f"make {folder}", "Set TFLAUNCH_HOME to another folder."):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder / ".lock"):
        plan = choose(request)
        if not plan.continues:
            plan.sweep.save()
        lock = Lock(plan.sweep.folder / "sweep.lock", has_workers=False)  # a successor follows the same points
        lock.take()
    with closing(lock):
        while not lock.take():
            if lock.has_live_holder:
                running = f"the sweep {plan.sweep.name} is already running. `tflaunch ls` shows its points."
                raise UsageError(running + lock.footnote)
            if news := lock.news(f"the earlier command of the sweep {plan.sweep.name}"):
                say_on_stderr(news)
            time.sleep(0.02)
        yield plan


def _by_name(request: SweepRequest) -> SweepPlan:
    name = request.wanted.sweep.name
    if (old := record.load(name)) is None:
        if taken := _taken(request.wanted.sweep):
            raise UsageError(f'a run named "{taken}" exists. Pick another --name for the sweep.')
        return request.wanted
    if request.new:
        raise UsageError(f'a sweep named "{name}" exists. Pick another --name, or leave out --new to continue it.')
    if changes := _changes(old, request):
        raise UsageError(
            f"the sweep {name} cannot go on, because this has changed since it began: {', '.join(changes)}. "
            "Undo that, or pick another --name."
        )
    return replace(request.wanted, sweep=old, continues=True)


def _by_command(request: SweepRequest) -> SweepPlan:
    wanted, note = request.wanted.sweep, ""
    for old in [] if request.new else record.all_sweeps():
        if (old.project, old.script) == (wanted.project, wanted.script):
            if not (changes := _changes(old, request)):
                return replace(request.wanted, sweep=old, continues=True)
            note = note or f"this is a new sweep, because it differs from {old.name} in: {', '.join(changes)}"
    stem = re.sub(r"-[0-9]+$", "", next(runs.free_names(wanted.script, record.sweeps_folder())))[:40]
    names = runs.free_names(f"{stem}-sweep.py", record.sweeps_folder())
    sweep = next(sweep for name in names if not _taken(sweep := replace(wanted, name=name)))
    return replace(request.wanted, sweep=sweep, note=note)


def _taken(sweep: Sweep) -> str | None:
    """A run whose name the sweep or one of its points needs."""
    folders = [runs.runs_folder() / sweep.name, *(sweep.run(point).root for point in sweep.points)]
    return next((folder.name for folder in folders if folder.exists()), None)


def _changes(old: Sweep, request: SweepRequest) -> list[str]:
    new = request.wanted.sweep
    differs = {
        "the project folder": old.project != new.project,
        "the script": old.script != new.script,
        "the script's arguments": old.args != new.args,
        "the grid": old.axes != new.axes,
        "the seed": request.has_seed and old.seed != new.seed,
        "the machine's cores": old.cores != new.cores,
    }
    # A setting that only one of two versions of tflaunch has is no change of the user's.
    options = [key for key in new.options if old.options.get(key, new.options[key]) != new.options[key]]
    return [
        *(what for what, changed in differs.items() if changed),
        *(sources.edited(old.sources, new.sources) if old.script == new.script else []),
        *(f"the setting {key}" for key in options if key != "workers" or old.axes == new.axes),
        *(f"the variable {key}" for key in _changed_variables(old, request.wanted.env)),
    ]


def _changed_variables(old: Sweep, env: dict[str, str]) -> list[str]:
    """The values are compared with those that a run keeps for `restart`, so the sweep stores not even a hash."""
    changed = env.keys() ^ set(old.variables)
    for point in old.started()[:1]:
        kept = stored.env(old.run(point))
        changed |= {key for key, value in env.items() if kept.get(key) != value}
    return sorted(changed)


def _options(config: RunConfig) -> dict[str, Any]:
    """Limits on recovery are left out: raising one is how a user gets a failed point through."""
    training = {key: value for key, value in asdict(config.training).items() if key not in ("seed", "cpus")}
    hosts = [{key: value for key, value in asdict(host).items() if key != "seats"} for host in config.hosts]
    options = {"hosts": hosts, "workers": config.workers, "cores": config.cores, "raw": config.raw, **training}
    options["scheduler"] = [config.scheduler, config.scheduler_settings]
    return json.loads(json.dumps(options))  # as they will be read back, with lists for tuples


def _local_cores(config: RunConfig, here: placement.Machine, parallel: int | None) -> int:
    """Points that run side by side are given seats, and the command warns if those are too few."""
    return (
        0 if config.scheduler or parallel != 1 else hosts_by_rank(config, here).count(LOCALHOST) * (config.cores or 1)
    )
