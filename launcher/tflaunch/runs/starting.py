"""Starting a run, or continuing one, under a detached supervisor."""

import json
import os
import secrets
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tflaunch.backends import registry
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs import following
from tflaunch.store import checkpoints, journal, ownership, runs, stored
from tflaunch.store.files import write_atomically
from tflaunch.store.paths import RunPaths
from tflaunch.store.supervision import already_running, begin_journal, detach, header, supervisor_lock
from tflaunch.wire import targets
from tflaunch.wire.channel import encode


def start(config: RunConfig, env: dict[str, str], folder: Path | None = None, *, call: bytes | None = None) -> RunPaths:
    """`call` is what `calls.pack` has made of a function."""
    if targets.kind(config.script) == "function" and call is None:
        raise UsageError(f"there is no script {config.script}. Start a function from Python, with `tflaunch.launch`.")
    paths = runs.create(config.name, config.script, folder or runs.runs_folder())
    config = replace(config, name=paths.root.name, token=secrets.token_hex(4))
    try:
        with supervisor_lock(paths) as lock:
            with runs.making(paths):
                if shared := _checkpoint_dir(config):
                    config.checkpoint_dir = str(shared / paths.root.name)
                if not _claim_checkpoint_dir(paths, config, is_new=True):
                    # No claim can be made from here, so the hosts get a name that no other run has.
                    config.checkpoint_dir = str(Path(str(config.checkpoint_dir)).with_name(config.run_id))
                if call:
                    write_atomically(paths.call, call)
                write_atomically(paths.env, json.dumps(env).encode())
                write_atomically(paths.journal, encode(header(config)))
                write_atomically(paths.config, config.to_json())
            _hand_over(paths, config, env, lock, fresh=False)
    except UsageError:
        shutil.rmtree(paths.root)
        if config.checkpoint_dir:
            with suppress(OSError):
                ownership.release(Path(config.checkpoint_dir), config.run_id)
        raise
    return paths


def restart(paths: RunPaths, config: RunConfig, *, fresh: bool, may_extend: bool = False) -> None:
    env = stored.env(paths)
    with supervisor_lock(paths):
        begin_journal(paths, config)
    if config.scheduler and not following.summarize(paths).ended:  # a queued job holds no lock
        raise already_running(paths)
    with supervisor_lock(paths) as lock:
        summary = journal.fold(paths)
        if summary.state == "succeeded" and not (fresh or may_extend):
            raise UsageError(
                f"{paths.root.name} has succeeded. To train it again from the start, add --fresh. To train on, give the "
                f"script its arguments again, as in `tflaunch restart {paths.root.name} -- --epochs 20`."
            )
        _claim_checkpoint_dir(paths, config, known_step=summary.checkpoint_step)
        config.generation += fresh
        with cannot(f"write in {paths.root}"):
            write_atomically(paths.config, config.to_json())
        if fresh:
            checkpoints.clear(paths.checkpoints)
            shutil.rmtree(paths.written, ignore_errors=True)  # calls count from 0 again
            if shared := _checkpoint_dir(config):
                checkpoints.clear(shared)
        if targets.kind(config.script) == "function":
            paths.result.unlink(missing_ok=True)
        runs.take_requests(paths)
        _hand_over(paths, config, env, lock, fresh=fresh)


def _hand_over(paths: RunPaths, config: RunConfig, env: dict[str, str], lock: int, *, fresh: bool) -> None:
    if backend := registry.named(config.scheduler):
        backend.submit(paths, config, env, lock, fresh=fresh)
    else:
        detach(paths, lock, "tflaunch.supervisor", ["--fresh"] if fresh else [])


def _checkpoint_dir(config: RunConfig) -> Path | None:
    """`checkpoint.dir`, unless it is a path that means something only to the workers, as inside a pod."""
    backend = registry.named(config.scheduler)
    return Path(config.checkpoint_dir) if config.checkpoint_dir and (not backend or backend.SHARES_FILES) else None


def _claim_checkpoint_dir(
    paths: RunPaths, config: RunConfig, *, is_new: bool = False, known_step: int | None = None
) -> bool:
    """False where the folder cannot be made here, and may exist on the hosts alone."""
    if (folder := _checkpoint_dir(config)) is None:
        return True
    try:
        ownership.claim(folder, ownership.Owner.here(config.run_id, paths.root), is_new=is_new, known_step=known_step)
    except OSError as error:
        if any(host.is_local for host in config.hosts) or (not is_new and os.path.isdir(folder)):
            raise UsageError(f"cannot make {folder} for checkpoint.dir: {error.strerror}.") from None
        return False
    return True
