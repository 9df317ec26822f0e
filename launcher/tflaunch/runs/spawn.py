"""Starting a run, or continuing one, under a detached supervisor."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tflaunch import __version__
from tflaunch.config.config import RunConfig
from tflaunch.errors import UsageError
from tflaunch.store import checkpoints, journal, ownership, runs, schedulers, stored
from tflaunch.store.files import try_lock, write_atomically
from tflaunch.store.paths import RunPaths
from tflaunch.wire.protocol import Message, encode

LOCK_TIME = 1.0  # a reader holds the lock for an instant, and so does a supervisor on its way out


def start(config: RunConfig, env: dict[str, str], folder: Path | None = None) -> RunPaths:
    paths = runs.create(config.name, config.script, folder or runs.runs_folder())
    config = replace(config, name=paths.root.name, token=secrets.token_hex(4))
    try:
        with supervisor_lock(paths) as lock:
            try:
                if config.checkpoint_dir and config.scheduler != "kubernetes":
                    config.checkpoint_dir = os.path.join(config.checkpoint_dir, paths.root.name)
                if not claim_checkpoint_dir(paths, config, is_new=True):
                    # No claim can be made from here, so the hosts get a name that no other run has.
                    config.checkpoint_dir = str(Path(str(config.checkpoint_dir)).with_name(config.run_id))
                write_atomically(paths.env, json.dumps(env).encode())
                write_atomically(
                    paths.journal, encode({"type": "run", "time": round(time.time(), 3), **_header(config)})
                )
                write_atomically(paths.config, config.to_json())
            except OSError as error:
                raise runs.unwritable(paths, error) from None
            _hand_over(paths, config, env, lock, fresh=False)
    except UsageError:
        shutil.rmtree(paths.root)
        if config.checkpoint_dir:
            with suppress(OSError):
                ownership.release(Path(config.checkpoint_dir), config.run_id)
        raise
    return paths


def _header(config: RunConfig) -> Message:
    facts = {"name": config.name, "script": config.script, "seed": config.training.seed, "raw": config.raw}
    return {"format": journal.FORMAT, "version": __version__, **facts}


def begin_journal(paths: RunPaths, config: RunConfig) -> None:
    """Give the journal what it lacks, if it is new or damaged. An attempt's number must never be used twice."""
    writer = journal.JournalWriter(paths)
    if not writer.summary.name:
        writer.write("run", **_header(config))
    last = max((attempt for attempt, _ in paths.worker_logs()), default=-1)
    if last >= writer.summary.next_attempt:
        writer.write("attempt", attempt=last, restart=False, hosts=[])
    writer.close()


def restart(paths: RunPaths, config: RunConfig, *, fresh: bool) -> None:
    env = stored.env(paths)
    with supervisor_lock(paths):
        begin_journal(paths, config)
    if config.scheduler and not runs.summarize(paths).ended:  # a queued job holds no lock
        raise _already_running(paths)
    with supervisor_lock(paths) as lock:
        summary = journal.fold(paths)
        if summary.state == "succeeded" and not fresh:
            raise UsageError(f"{paths.root.name} has succeeded. To train it again from the start, add --fresh.")
        claim_checkpoint_dir(paths, config, known_step=summary.checkpoint_step)
        config.generation += fresh
        try:
            write_atomically(paths.config, config.to_json())
        except OSError as error:
            raise UsageError(f"cannot write in {paths.root}: {error.strerror}.") from None
        if fresh:
            checkpoints.clear(paths.checkpoints)
            if config.checkpoint_dir and config.scheduler != "kubernetes":
                checkpoints.clear(Path(config.checkpoint_dir))
        runs.take_requests(paths)
        _hand_over(paths, config, env, lock, fresh=fresh)


def _hand_over(paths: RunPaths, config: RunConfig, env: dict[str, str], lock: int, *, fresh: bool) -> None:
    if config.scheduler:
        schedulers.named(config.scheduler).submit(paths, config, env, lock, fresh=fresh)
    else:
        detach(paths, lock, "tflaunch.supervisor", ["--fresh"] if fresh else [])


def claim_checkpoint_dir(
    paths: RunPaths, config: RunConfig, *, is_new: bool = False, known_step: int | None = None
) -> bool:
    """False where the folder cannot be made here, and may exist on the hosts alone."""
    if config.checkpoint_dir is None or config.scheduler == "kubernetes":  # there it is a path inside the pods
        return True
    folder = Path(config.checkpoint_dir)
    try:
        ownership.claim(folder, ownership.Owner.here(config.run_id, paths.root), is_new=is_new, known_step=known_step)
    except OSError as error:
        if any(host.is_local for host in config.hosts) or (not is_new and os.path.isdir(folder)):
            raise UsageError(f"cannot make {folder} for checkpoint.dir: {error.strerror}.") from None
        return False
    return True


def _already_running(paths: RunPaths) -> UsageError:
    name = paths.root.name
    return UsageError(f"{name} is already running. See `tflaunch attach {name}` and `tflaunch down {name}`.")


@contextmanager
def supervisor_lock(paths: RunPaths, patience: float = LOCK_TIME) -> Iterator[int]:
    deadline = time.monotonic() + patience
    while (lock := try_lock(paths.supervisor_lock)) is None:
        if time.monotonic() > deadline:
            raise _already_running(paths)
        time.sleep(0.02)
    try:
        yield lock
    finally:
        os.close(lock)


def detach(paths: RunPaths, lock: int, module: str, options: list[str]) -> None:
    """The supervisor inherits the lock, so the run is never seen without an owner."""
    with open(paths.supervisor_log, "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", module, str(paths.root), *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            pass_fds=[lock],
            start_new_session=True,
        )
    reader = journal.JournalReader(paths)
    while reader.summary.supervisor_pid != process.pid and process.poll() is None:
        time.sleep(0.01)
        with suppress(FileNotFoundError):  # the supervisor of a deleted run ends by itself
            reader.read()
    threading.Thread(target=process.wait, daemon=True).start()  # or it would stay a zombie while we watch
