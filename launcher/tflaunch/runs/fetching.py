"""Bringing a remote chief's files here in mid-run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tflaunch import text
from tflaunch.backends import registry
from tflaunch.backends.kubernetes import manifests
from tflaunch.config.run import RunConfig
from tflaunch.errors import Unanswered, UsageError
from tflaunch.runs import asking, following
from tflaunch.store import runs, stored
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary
from tflaunch.supervisor.policy.decision import FILES_LOST
from tflaunch.wire.messages import Fetched

PROGRESS_INTERVAL = 3.0
MAX_LISTED = 20


@dataclass(frozen=True)
class Fetch:
    message: str  # what came and where it is, or why nothing had to
    files: list[Path] = field(default_factory=list)  # those that came
    is_complete: bool = True


def fetch(paths: RunPaths, say: Callable[[str], None] = text.say) -> Fetch:
    """Waits until the files are here."""
    name, config = paths.root.name, stored.config(paths)
    if (backend := registry.named(config.scheduler)) and not backend.SHARES_FILES:
        raise UsageError(
            f"{name} runs on Kubernetes, from where tflaunch brings no files. Its folder is "
            f"{manifests.volume_folder(config)}/runs/{name} on the volume claim. `kubectl cp` copies from a pod."
        )
    if not config.has_remote_hosts:
        return _needless(paths, config)
    if config.is_searcher:
        raise UsageError(f"{name} is a searcher, whose files go to its chief. Fetch {name.rpartition('.')[0]}.")
    if not following.summarize(paths).ended:
        told_at = time.monotonic()
        for reply in filter(None, asking.ask(paths, "fetch")):
            if reply["type"] == "fetched":
                return _describe(paths, reply)
            if reply["type"] == "refused":
                raise Unanswered(f"cannot fetch the files of {name}: {reply['reason']}.")
            if reply["type"] == "needless" and not reply["is_ending"]:
                return _needless(paths, config)
            if reply["type"] == "progress" and time.monotonic() - told_at > PROGRESS_INTERVAL:
                told_at = time.monotonic()
                say(f"{text.size(reply['bytes'])} so far")
    return _after_end(paths, config, following.wait(paths))


def _needless(paths: RunPaths, config: RunConfig) -> Fetch:
    where = "on a node that shares this machine's files" if config.in_allocation else "on this machine"
    folder = paths.outputs if config.own_folder else config.project
    said = f"there is nothing to fetch, since the chief of {paths.root.name} works {where}"
    return Fetch(f"{said}. Its files are in {folder}, and its TFLAUNCH_RUN_DIR is {paths.root}.")


def _after_end(paths: RunPaths, config: RunConfig, summary: Summary) -> Fetch:
    name, chief = paths.root.name, summary.workers[0].host if summary.workers else None
    if chief is None:
        return Fetch(f"{name} has {summary.state} before any worker started, so there is nothing to fetch.")
    if any(host.is_local and host.name == chief for host in config.hosts):
        return _needless(paths, config)
    if runs.collection_mark(paths, summary.attempt).exists() or (
        summary.state == "succeeded" and not any(FILES_LOST in notice for notice in summary.notices)
    ):
        return Fetch(f"{name} has {summary.state}, and its files came here then. They are in {_places(paths)}.")
    remedy = f" `tflaunch restart {name}` brings them when it ends." * (summary.state != "succeeded")
    return Fetch(
        f"{name} has {summary.state}, and not all its files may have come. Those that did are in {_places(paths)}. "
        f"The rest are under {config.remote.workdir} on {chief}.{remedy}",
        is_complete=False,
    )


def _places(paths: RunPaths) -> str:
    return f"{paths.outputs} and {paths.root}" if paths.outputs.exists() else str(paths.root)


def _describe(paths: RunPaths, reply: Fetched) -> Fetch:
    arrived, host = reply["arrived"], reply["host"]
    lines = [
        f"fetched {text.plural(len(arrived), 'file')} ({text.size(sum(one['bytes'] for one in arrived))}) from {host}"
    ]
    if not arrived:
        lines = [f"nothing new has come from {host}"]
    if reply["unchanged"]:
        lines[0] += f". Up to date in {_places(paths)}: {text.plural(reply['unchanged'], 'file')}"
    lines += _listed([f"{one['path']} ({text.size(one['bytes'])})" for one in arrived])
    if reply["busy"]:
        lines += ["Left for the next fetch, since the script is writing them:", *_listed(reply["busy"])]
    if reply["removed"]:
        lines += ["Removed here, since the script has deleted them:", *_listed(reply["removed"])]
    files = [Path(one["path"]) for one in arrived]
    return Fetch("\n".join([*lines, *reply["problems"][:MAX_LISTED]]), files, not reply["problems"])


def _listed(items: list[str]) -> list[str]:
    more = len(items) - MAX_LISTED
    return [f"  {item}" for item in items[:MAX_LISTED]] + [f"  and {more:,} more"] * (more > 0)
