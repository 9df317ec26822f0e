"""Deleting ended runs, with their checkpoints and their data on remote hosts, and none of the user's files."""

import difflib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tflaunch import text
from tflaunch.backends import registry
from tflaunch.config.run import RunConfig
from tflaunch.errors import DamagedFile, UsageError
from tflaunch.runs import cleaning, following, relatives
from tflaunch.store import journal, ownership, runs, stored
from tflaunch.store.files import is_held
from tflaunch.store.leases import is_in_use
from tflaunch.store.paths import RunPaths
from tflaunch.store.removal import Removal, files_in
from tflaunch.store.summary import Summary
from tflaunch.store.supervision import supervisor_lock
from tflaunch.wire.events import state_event

MAX_NAMED = 6


@dataclass
class Family:
    """Runs that go together: one by itself, a search with its searchers, or a sweep's points."""

    name: str
    members: list[RunPaths]
    created: float = 0.0
    is_driven: Callable[[], bool] = lambda: False  # whether the command that starts its members still runs
    record: list[Path] = field(default_factory=list)  # a sweep's own files
    is_sweep: bool = False


@dataclass
class Removed:
    names: list[str] = field(default_factory=list)
    freed: int = 0
    is_complete: bool = True


def select(names: Sequence[str], sweeps: Sequence[Family]) -> list[Family]:
    """All names are checked before anything is deleted. A point or a searcher may be named by itself."""
    families = _families(sweeps)
    known = {
        paths.root.name: Family(paths.root.name, [paths], is_driven=family.is_driven)
        for family in families
        for paths in family.members
    }
    known |= {family.name: family for family in sorted(families, key=lambda family: not family.is_sweep)}
    for name in (name for name in names if name not in known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f'Did you mean "{close[0]}"?' if close else "`tflaunch ls` lists the runs."
        raise UsageError(f'there is no run or sweep named "{name}", so nothing was deleted. {hint}')
    chosen = [known[name] for name in dict.fromkeys(names)]
    for obstacle in filter(None, map(_obstacle, chosen)):
        raise UsageError(f"{obstacle} Nothing was deleted.")
    return chosen


def older_than(seconds: float, sweeps: Sequence[Family]) -> list[Family]:
    """Those in which nothing has happened for that long. A sweep or a search goes whole or not at all."""
    limit = time.time() - seconds
    old = (one for one in _families(sweeps) if max([one.created, *map(_last_news, one.members)]) < limit)
    return [family for family in old if not _obstacle(family)]


def _families(sweeps: Sequence[Family]) -> list[Family]:
    every, families = runs.all_runs(), list(sweeps)
    for chief in (paths for paths in every if paths.search.exists()):
        is_driven = partial(is_held, chief.search_guard)
        families.append(Family(chief.root.name, [*relatives.searchers(chief), chief], is_driven=is_driven))
    taken = {paths for family in families for paths in family.members}
    return families + [Family(paths.root.name, [paths]) for paths in every if paths not in taken]


def _fold(paths: RunPaths) -> Summary:
    with suppress(OSError, UsageError):
        return journal.fold(paths)
    return Summary()


def _last_news(paths: RunPaths) -> float:
    """Where the journal is damaged, the times of the files must do."""
    if (summary := _fold(paths)).name:
        return summary.updated
    files = (paths.journal, paths.config, *paths.worker_logs().values())
    return max((path.stat().st_mtime for path in files if path.exists()), default=time.time())


def _obstacle(family: Family) -> str | None:
    if family.is_driven():
        return f"{family.name} belongs to a sweep or a search that is still running. Stop that first."
    return next(filter(None, map(_obstacle_to_run, family.members)), None)


def _obstacle_to_run(paths: RunPaths) -> str | None:
    name, backend = paths.root.name, registry.of(paths)
    if paths.root.is_symlink():
        return f"{paths.root} is a link to {os.path.realpath(paths.root)}, and rm follows no link."
    live = f"{name} is live or queued. Stop it first with `tflaunch down {name}`."
    try:
        if not following.summarize(paths).ended:
            return live
    except DamagedFile:
        if runs.is_supervised(paths) or (backend and backend.SHARES_FILES and _has_live_job(paths, backend)):
            return live
    except UsageError as error:
        return str(error)
    if backend and not backend.SHARES_FILES and backend.has_job(paths) and not _fold(paths).ended:
        return f"the job of {name} may still be running. Stop it first with `tflaunch down {name}`."
    runs.wait_for_processes(paths)
    if any(map(is_in_use, paths.internal.glob("*.lock"))):
        return f"{name} still has processes. Try again once they have ended."
    return None


def _has_live_job(paths: RunPaths, backend: registry.Backend) -> bool:
    """For a run without a journal. The scheduler reads that only to explain a job's end."""
    try:
        state = backend.look(paths)
    except FileNotFoundError:
        state = state_event("failed")
    except UsageError:
        return True
    return not (state and Summary(state=state["state"]).ended)


def remove(families: Sequence[Family], sweeps: Sequence[Family], say: Callable[[str], None] = text.say) -> Removed:
    """A run that cannot be deleted is named, and the others still go."""
    result, configs = Removed(), []
    # A sweep that goes on would start a missing point again, in an emptied folder.
    points = {paths for sweep in sweeps if sweep not in families for paths in sweep.members}
    for family in families:
        removal, name = Removal(), family.name
        try:
            for paths in (paths for paths in family.members if runs.is_run(paths)):
                name, config = paths.root.name, _config(paths)
                _remove_run(paths, config, removal, say)
                configs += [config] if config else []
                result.names.append(name)
                if paths in points and paths.root in removal.kept:
                    removal.kept[removal.kept.index(paths.root)] = _set_aside(paths.root)
            for path in family.record:
                removal.of_file(path)
            for folder in {path.parent for path in family.record}:
                removal.close(folder)
            say(f"deleted {_title(family)} ({text.size(removal.freed)})")
        except (OSError, UsageError) as error:
            result.is_complete = False
            say(f"cannot delete all of {name}: {error}")
        result.freed += removal.freed
        for folder in removal.kept:
            say(f"kept your files in {folder}: {_contents(folder)}")
    result.freed += sum(_remove_remote(configs, say))
    return result


def _title(family: Family) -> str:
    if family.is_sweep:
        return f"the sweep {family.name} and {text.plural(len(family.members), 'point')}"
    others = len(family.members) - 1
    return family.name + f" and {text.plural(others, 'searcher')}" * bool(others)


def _config(paths: RunPaths) -> RunConfig | None:
    with suppress(DamagedFile):
        return stored.config(paths)
    return None


def _remove_run(paths: RunPaths, config: RunConfig | None, removal: Removal, say: Callable[[str], None]) -> None:
    name, backend, summary = paths.root.name, registry.of(paths), _fold(paths)
    if obstacle := _obstacle_to_run(paths):  # it may have been restarted meanwhile
        raise UsageError(obstacle)
    if backend and not backend.SHARES_FILES and "may still run" in summary.message:
        backend.stop(paths, force=True)  # no command could reach its job later
    with ExitStack() as stack:
        if paths.internal.is_dir():
            stack.enter_context(supervisor_lock(paths))
        if (now := _fold(paths)).updated > summary.updated and not now.ended:
            raise UsageError("it has just been restarted")
        if not config:
            say(f"the settings of {name} are damaged, so any checkpoint.dir or host that it had is left as it is")
        elif backend and not backend.SHARES_FILES:
            say(f"the checkpoints and files of {name} stay on its volume claim, in the folder {config.run_id}")
        elif reason := _remove_shared(paths, config, summary, removal):
            say(f"left {config.checkpoint_dir} as it is, since {reason}")
        removal.of_run(paths, of_worker=bool(config and config.external))


def _remove_shared(paths: RunPaths, config: RunConfig, summary: Summary, removal: Removal) -> str | None:
    """The run's folder under `checkpoint.dir`. Returns why not."""
    if not (config.checkpoint_dir and os.path.isdir(config.checkpoint_dir)):
        return None
    folder, run = Path(config.checkpoint_dir), ownership.Owner.here(config.run_id, paths.root)
    if config.external:
        return "a `tflaunch worker` on another machine may go on from it"
    if not ownership.belongs_to(folder, run, summary.checkpoint_step) or ownership.is_for_original(folder, run):
        return "this run does not own it"
    removal.of_checkpoints(folder)
    ownership.release(folder, run.run_id)
    if not Path(run.run_dir).is_relative_to(os.path.realpath(folder)):
        removal.close(folder)
    return None


def _set_aside(folder: Path) -> Path:
    names = (f"{folder.name}-kept" + f"-{number}" * (number > 1) for number in itertools.count(1))
    return folder.rename(next(path for path in map(folder.with_name, names) if not os.path.lexists(path)))


def _contents(folder: Path) -> str:
    names = [entry.name + "/" * entry.is_dir() for entry in sorted(folder.iterdir())]
    size, more = sum(file.lstat().st_size for file in files_in(folder)), len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + f" and {more:,} more" * (more > 0) + f" ({text.size(size)})"


def _remove_remote(configs: Iterable[RunConfig], say: Callable[[str], None]) -> Iterator[int]:
    """The bytes that each host has freed. Runs that reach a host in the same way share one connection."""

    def way(config: RunConfig) -> str:
        return repr(([(host.name, host.python) for host in config.hosts], config.remote))

    for _, group in itertools.groupby(sorted((one for one in configs if one.has_remote_hosts), key=way), way):
        for host, reply in cleaning.remove_own_files(list(group)).items():
            if not isinstance(reply, dict):
                say(f"{host} still has its copy, since {reply.reason}. `tflaunch clean` removes that later")
                continue
            yield reply["bytes"]
            say(f"{host}: freed {text.size(reply['bytes'])}")
            for folder in reply.get("kept", []):
                say(f"{host}: kept your files in {folder}. `tflaunch clean` removes a host's runs whole")
