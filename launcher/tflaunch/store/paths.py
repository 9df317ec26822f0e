"""Every path inside a run's folder."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tflaunch.store.files import locked, read_records


class _Inside:
    """An attribute of `RunPaths` that is a fixed path below its root."""

    def __init__(self, relative: str) -> None:
        self._relative = relative

    def __get__(self, paths: RunPaths, _: type) -> Path:
        return paths.root / self._relative


@dataclass(frozen=True)
class RunPaths:
    root: Path

    journal = _Inside("events.jsonl")
    checkpoints = _Inside("checkpoints")
    outputs = _Inside("outputs")  # what a run wrote in its working folder, where that was not the project itself
    figures = _Inside("figures")  # the pictures that a notebook has shown
    result = _Inside("result.pickle")  # what a function has returned
    workspace = _Inside("workspace")
    logs = _Inside("logs")
    supervisor_log = _Inside("logs/supervisor.log")
    # Scripts write their own files in the run's folder, so ours keep out of their way.
    internal = _Inside(".tflaunch")
    config = _Inside(".tflaunch/config.json")
    call = _Inside(".tflaunch/call")  # a function with its arguments
    env = _Inside(".tflaunch/env.json")
    summary_cache = _Inside(".tflaunch/summary.json")
    reserve = _Inside(".tflaunch/reserve")
    search = _Inside(".tflaunch/search.json")  # the settings of `tune`, in the folder of its chief
    search_guard = _Inside(".tflaunch/tune-guard")  # locked by the command that drives the search
    changes = _Inside(".tflaunch/changes.jsonl")  # what each attempt has done to files
    slurm_job = _Inside(".tflaunch/job.json")
    kubernetes_launch = _Inside(".tflaunch/kubernetes.json")
    supervisor_lock = _Inside(".tflaunch/supervisor.lock")
    requests = _Inside(".tflaunch/requests")
    written = _Inside(".tflaunch/written")  # notes of the files that each training call has written

    @property
    def has_events(self) -> bool:
        return self.journal.is_file() and self.journal.stat().st_size > 0

    def agent_lock(self, host: str) -> Path:
        return self.internal / f"agent-{host}.lock"

    def agent_log(self, host: str) -> Path:
        return self.logs / f"agent-{host}.log"

    def worker_log(self, attempt: int, rank: int) -> Path:
        return self.logs / f"attempt-{attempt}" / f"rank-{rank}.log"

    def worker_logs(self) -> dict[tuple[int, int], Path]:
        """By attempt and rank, in order."""
        matches = (re.search(r"attempt-([0-9]+)/rank-([0-9]+)\.log$", str(path)) for path in self.logs.glob("*/*"))
        return dict(sorted(((int(match[1]), int(match[2])), Path(match.string)) for match in matches if match))

    def worker_stack(self, attempt: int, rank: int) -> Path:
        return self.scratch(attempt) / f"stack-{rank}"

    def scratch(self, attempt: int) -> Path:
        """Shared by the workers that share this folder, and removed when the attempt ends."""
        return self.internal / f"attempt-{attempt}"

    def board(self, attempt: int) -> Path:
        return self.scratch(attempt) / "changes"

    def relayed_board(self, attempt: int) -> Path:
        return self.scratch(attempt) / "changes-elsewhere"

    def optimized_graphs(self, rank: int) -> Path:
        return self.internal / f"graphs-{rank}"

    def pinned_source(self, launch: int, path: str) -> Path:
        return self.internal / f"sources-{launch}" / hashlib.sha256(os.fsencode(path)).hexdigest()

    def create(self) -> None:
        for folder in (self.root, self.internal, self.logs, self.requests):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def identify(self) -> str:
        """A random name for this very folder, which the first to ask draws."""
        with locked(self.internal / "folder-id") as fd:
            if not os.fstat(fd).st_size:
                os.write(fd, os.urandom(8).hex().encode())
            return os.pread(fd, 16, 0).decode(errors="replace")

    def clear_scratch(self, before: int) -> None:
        """With the links that workers made for paths named by the clock. Another node may be in a later attempt."""
        for scratch in self.internal.glob("attempt-[0-9]*"):
            if int(scratch.name.partition("-")[2]) >= before:
                continue
            kept = set(read_records(scratch / "kept-links"))
            with suppress(OSError):
                for link in filter(os.path.islink, {*read_records(scratch / "links")} - kept):
                    os.unlink(link)
            shutil.rmtree(scratch, ignore_errors=True)
