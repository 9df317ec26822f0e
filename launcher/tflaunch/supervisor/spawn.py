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
from tflaunch.store import checkpoints, journal, runs
from tflaunch.store.files import try_lock, write_atomically
from tflaunch.store.paths import RunPaths

LOCK_TIME = 1.0  # a reader holds the lock for an instant, and so does a supervisor on its way out


def start(config: RunConfig, env: dict[str, str], folder: Path | None = None) -> RunPaths:
    paths = runs.create(config.name, config.script, folder or runs.runs_folder())
    try:
        name = paths.root.name
        config = replace(config, name=name, token=secrets.token_hex(4))
        config.checkpoint_dir = _claim_checkpoint_dir(config)
    except UsageError:
        shutil.rmtree(paths.root)
        raise
    with _supervisor_lock(paths) as lock:
        write_atomically(paths.env, json.dumps(env).encode())
        write_atomically(paths.config, config.to_json())
        writer = journal.JournalWriter(paths)
        header = {"name": name, "script": config.script, "seed": config.training.seed, "raw": config.raw}
        writer.write("run", format=journal.FORMAT, version=__version__, **header)
        writer.close()
        _spawn(paths, lock, [])
    return paths


def restart(paths: RunPaths, config: RunConfig, *, fresh: bool) -> None:
    with _supervisor_lock(paths) as lock:
        reader = journal.JournalReader(paths)
        reader.read()
        if reader.summary.state == "succeeded" and not fresh:
            raise UsageError(f"{paths.root.name} has succeeded. To train it again from the start, add --fresh.")
        if fresh:
            config.generation += 1
            for folder in {Path(config.checkpoint_dir or paths.checkpoints), paths.checkpoints}:
                checkpoints.clear(folder)
        runs.take_requests(paths)
        write_atomically(paths.config, config.to_json())
        _spawn(paths, lock, ["--fresh"] if fresh else [])


def _claim_checkpoint_dir(config: RunConfig) -> str | None:
    if config.checkpoint_dir is None:
        return None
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


@contextmanager
def _supervisor_lock(paths: RunPaths) -> Iterator[int]:
    deadline, name = time.monotonic() + LOCK_TIME, paths.root.name
    while (lock := try_lock(paths.supervisor_lock)) is None:
        if time.monotonic() > deadline:
            raise UsageError(f"{name} is already running. See `tflaunch attach {name}` and `tflaunch down {name}`.")
        time.sleep(0.02)
    try:
        yield lock
    finally:
        os.close(lock)


def _spawn(paths: RunPaths, lock: int, options: list[str]) -> None:
    """The supervisor inherits the lock, so the run is never seen without an owner."""
    with open(paths.supervisor_log, "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "tflaunch.supervisor", str(paths.root), *options],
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
