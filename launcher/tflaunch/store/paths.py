"""Every path inside a run's folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunPaths:
    root: Path

    @property
    def journal(self) -> Path:
        return self.root / "events.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def internal(self) -> Path:
        """Scripts write their own files in the run's folder, so ours keep out of their way."""
        return self.root / ".tflaunch"

    @property
    def config(self) -> Path:
        return self.internal / "config.json"

    @property
    def env(self) -> Path:
        return self.internal / "env.json"

    @property
    def summary_cache(self) -> Path:
        return self.internal / "summary.json"

    @property
    def reserve(self) -> Path:
        return self.internal / "reserve"

    @property
    def slurm_job(self) -> Path:
        return self.internal / "job.json"

    @property
    def kubernetes_launch(self) -> Path:
        return self.internal / "kubernetes.json"

    @property
    def supervisor_lock(self) -> Path:
        return self.internal / "supervisor.lock"

    @property
    def requests(self) -> Path:
        return self.internal / "requests"

    @property
    def supervisor_log(self) -> Path:
        return self.logs / "supervisor.log"

    def agent_lock(self, host: str) -> Path:
        return self.internal / f"agent-{host}.lock"

    def agent_log(self, host: str) -> Path:
        return self.logs / f"agent-{host}.log"

    def worker_log(self, attempt: int, rank: int) -> Path:
        return self.logs / f"attempt-{attempt}" / f"rank-{rank}.log"

    def worker_logs(self) -> dict[tuple[int, int], Path]:
        """By attempt and rank, in order."""
        matches = (
            (re.search(r"attempt-([0-9]+)/rank-([0-9]+)\.log$", str(path)), path) for path in self.logs.glob("*/*")
        )
        return dict(sorted(((int(match[1]), int(match[2])), path) for match, path in matches if match))

    def worker_stack(self, attempt: int, rank: int) -> Path:
        return self.scratch(attempt) / f"stack-{rank}"

    def scratch(self, attempt: int) -> Path:
        """Shared by the workers that share this folder, and removed when the attempt ends."""
        return self.internal / f"attempt-{attempt}"

    def pinned_source(self, launch: int, path: str) -> Path:
        return self.internal / f"sources-{launch}" / hashlib.sha256(os.fsencode(path)).hexdigest()

    def create(self) -> None:
        for folder in (self.root, self.internal, self.logs, self.requests):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def clear_scratch(self, before: int) -> None:
        """With the links that workers made for paths named by the clock. Another node may be in a later attempt."""
        for scratch in self.internal.glob("attempt-[0-9]*"):
            if int(scratch.name.partition("-")[2]) >= before:
                continue
            with suppress(OSError, ValueError):
                for link in map(json.loads, (scratch / "links").read_text().splitlines()):
                    if os.path.islink(link):
                        os.unlink(link)
            shutil.rmtree(scratch, ignore_errors=True)
