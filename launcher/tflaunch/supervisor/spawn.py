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
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tflaunch import __version__
from tflaunch.errors import UsageError
from tflaunch.spec.config import RunConfig
from tflaunch.store import checkpoints, journal, runs, schedulers
from tflaunch.store.files import try_lock, write_atomically
from tflaunch.store.paths import RunPaths

LOCK_TIME = 1.0  # a reader holds the lock for an instant, and so does a supervisor on its way out


def start(config: RunConfig, env: dict[str, str], folder: Path | None = None) -> RunPaths:
    paths = runs.create(config.name, config.script, folder or runs.runs_folder())
    try:
        config = replace(config, name=paths.root.name, token=secrets.token_hex(4))
        config.checkpoint_dir = _claim_checkpoint_dir(config)
        with supervisor_lock(paths) as lock:
            write_atomically(paths.env, json.dumps(env).encode())
            write_atomically(paths.config, config.to_json())
            begin_journal(paths, config)
            _hand_over(paths, config, lock, fresh=False)
    except UsageError:
        shutil.rmtree(paths.root)
        raise
    return paths


def begin_journal(paths: RunPaths, config: RunConfig) -> None:
    writer = journal.JournalWriter(paths)
    header = {"name": config.name, "script": config.script, "seed": config.training.seed, "raw": config.raw}
    writer.write("run", format=journal.FORMAT, version=__version__, **header)
    writer.close()


def restart(paths: RunPaths, config: RunConfig, *, fresh: bool) -> None:
    if config.scheduler and not runs.summarize(paths).ended:  # a queued job holds no lock
        raise _already_running(paths)
    with supervisor_lock(paths) as lock:
        if journal.fold(paths).state == "succeeded" and not fresh:
            raise UsageError(f"{paths.root.name} has succeeded. To train it again from the start, add --fresh.")
        if fresh:
            config.generation += 1
            checkpoints.clear(paths.checkpoints)
            if config.checkpoint_dir and config.scheduler != "kubernetes":
                checkpoints.clear(Path(config.checkpoint_dir))
        runs.take_requests(paths)
        write_atomically(paths.config, config.to_json())
        _hand_over(paths, config, lock, fresh=fresh)


def _hand_over(paths: RunPaths, config: RunConfig, lock: int, *, fresh: bool) -> None:
    if config.scheduler:
        schedulers.named(config.scheduler).submit(paths, config, json.loads(paths.env.read_bytes()), lock, fresh=fresh)
    else:
        detach(paths, lock, "tflaunch.supervisor", ["--fresh"] if fresh else [])


def _claim_checkpoint_dir(config: RunConfig) -> str | None:
    if config.checkpoint_dir is None or config.scheduler == "kubernetes":  # there it is a path inside the pods
        return config.checkpoint_dir
    name, folder = config.name, Path(config.checkpoint_dir, str(config.name))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / f".run-{config.run_id}").touch()  # a host that sees this shares the folder
    except OSError as error:
        if not any(host.is_local for host in config.hosts):
            return str(folder)  # it may exist on the hosts alone
        raise UsageError(f"cannot make {folder} for checkpoint.dir: {error.strerror}.") from None
    if checkpoints.scan(folder):
        raise UsageError(
            f"{folder} holds the checkpoints of another run named {name}. Move it, or pick another --name."
        )
    return str(folder)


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
        reader.read()
    threading.Thread(target=process.wait, daemon=True).start()  # or it would stay a zombie while we watch
