"""Making a host ready for workers, and describing it."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tflaunch.agent import machine, network, usage
from tflaunch.agent.environments import BuildFailed, Environment
from tflaunch.agent.project import ProjectCopy
from tflaunch.config.placement import Machine
from tflaunch.config.recipe import Recipe
from tflaunch.store import checkpoints, disks
from tflaunch.store.locks import WATCH_TIME, Lock
from tflaunch.store.paths import RunPaths
from tflaunch.store.workspace import Workspace
from tflaunch.wire.messages import ConfigureOrder, FromAgent, HostDescription, HostFault, HostReady
from tflaunch.wire.settings import ALLREDUCE_PROGRAM

# Reads the packages' records, which takes a hundredth of the time of importing them.
_VERSIONS = """
import importlib.metadata as m, importlib.util as u, json, platform
found = {}
for d in m.distributions():
    found.setdefault((d.metadata["Name"] or "").lower().replace("_", "-"), d.version)
tf = [v for n, v in found.items() if n in ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-rocm", "tf-nightly")]
tf = tf[0] if tf else "unknown" if u.find_spec("tensorflow") else None
print(json.dumps({"Python": platform.python_version(), "TensorFlow": tf, "Keras": found.get("keras") or found.get("keras-nightly")}))
"""


class Unusable(Exception):
    def __init__(self, check: str, reason: str, detail: str = "") -> None:
        self.message: HostFault = {"type": "unusable", "check": check, "reason": reason, "detail": detail}


def wait_for(future: Future[Any]) -> Generator[None, None, Any]:
    while not future.done():
        yield
    return future.result()


class HostSetup:
    """Carries out a `ConfigureOrder`. `prepare` yields whenever it waits, so that the agent goes on answering."""

    def __init__(self, config: ConfigureOrder, send: Callable[[FromAgent], None], jobs: ThreadPoolExecutor) -> None:
        self.config, self._send, self._jobs = config, send, jobs
        self.name, self.env = config["host"], {**os.environ, **config["env"]}
        self.project, self.python, self.copy = config["project"], config["python"], None
        if shipment := config.get("shipment"):
            workdir = Path(config["workdir"]).expanduser().absolute()
            self.copy = ProjectCopy(workdir, shipment)
            self.project = str(self.copy.folder)
            self.paths = RunPaths(workdir / "runs" / config["run_id"] / config["folder"])
        else:
            self.paths = RunPaths(Path(config["run_dir"]))
        self.paths.create()
        self.workspace = Workspace(self.paths) if config.get("own_folder") else None
        self.folder = self.workspace.folder(self.project) if self.workspace else self.project  # where workers start
        program = Path(__file__).parents[1] / "worker/programs/allreduce.py"
        self.argv = [str(program)] if config["argv"] == [ALLREDUCE_PROGRAM] else config["argv"]
        self.lock: int | None = None
        self.has_files = False
        self.checkpoints, self.shares_checkpoints = self._find_checkpoint_dir()

    def _find_checkpoint_dir(self) -> tuple[Path, bool]:
        """And whether the supervisor sees the same folder."""
        given = self.config["checkpoint_dir"]
        if not self.copy or (given and Path(given, f".run-{self.config['run_id']}").exists()):
            return Path(given or self.paths.checkpoints), True
        if given and os.access(Path(given).parent, os.W_OK):  # perhaps shared among the hosts alone
            generation = self.config["folder"].partition("-")[0]
            return Path(given).with_name(f"{self.config['run_id']}-{generation}"), False
        return self.paths.checkpoints, False

    def prepare(self, on_python_ready: Callable[[], object]) -> Generator[None, None, HostReady]:
        yield from self._take_over()
        self.paths.clear_scratch(self.config["launch"])
        if self.copy:
            checkpoints.sweep(self.paths.checkpoints, checkpoints.OUTGOING)
            yield from self._update(self.copy)
            self._find_python()
        on_python_ready()
        return {
            "type": "ready",
            "machine": asdict(self._share_of_machine()),
            "run_dir": str(self.paths.root),
            "folder_id": self.paths.identify(),
            "disks": sorted({name for _, name in disks.mounts()}),
            "project": self.folder,
            "checkpoint_dir": str(self.checkpoints),
            "shares_checkpoints": self.shares_checkpoints,
            **((yield from self._describe()) if self.config["describe"] else HostDescription()),
        }

    def _describe(self) -> Generator[None, None, HostDescription]:
        return {
            "versions": (yield from wait_for(self._jobs.submit(self._versions))),
            "addresses": network.addresses(),
            "memory": machine.memory(),
            "disk": shutil.disk_usage(self.paths.root).free,
            "clock": time.time(),
            "python": self.python,
        }

    def _share_of_machine(self) -> Machine:
        """A scheduler need not confine a job to what it gave. It names the GPUs that it gave, if any."""
        if not (cores := self.config.get("cores")):
            return machine.inspect(self.env)
        found = machine.inspect({"CUDA_VISIBLE_DEVICES": "", **self.env})
        return replace(found, cores=min(found.cores, cores))

    def _take_over(self) -> Generator[None, None, None]:
        """An earlier agent of this run may still have workers. Its lock lasts until they are gone."""
        lock, asked = Lock(self.paths.agent_lock(self.name)), False
        while not lock.take():
            if not asked:
                asked = True
                with suppress(OSError, ValueError):
                    pid, started = json.loads(lock.path.read_bytes())
                    if started is not None and usage.start_time(pid) == started:
                        os.kill(pid, signal.SIGHUP)
                        os.kill(pid, signal.SIGCONT)
            if lock.waited > WATCH_TIME and (news := lock.news("the run's earlier agent")):
                self._send({"type": "notice", "level": "info", "message": f"{self.name}: {news}"})
            yield
        assert lock.fd is not None
        os.ftruncate(lock.fd, 0)
        os.write(lock.fd, json.dumps([os.getpid(), usage.start_time(os.getpid())]).encode())
        self.lock = lock.fd

    def _update(self, copy: ProjectCopy) -> Generator[None, None, None]:
        while not copy.lock.take():
            if copy.lock.waited > WATCH_TIME and (news := copy.lock.news("another upload or setup of the project")):
                self._send({"type": "notice", "level": "info", "message": f"{self.name}: {news}"})
            yield
        try:
            self._send({"type": "need", "names": copy.needed(keep_changes=self.config.get("is_search", False))})
            while not self.has_files:
                yield
            copy.pin_sources(self.paths, self.config["launch"], self.argv[0])
            if recipe := Recipe.decode(self.config["setup"]):
                yield from self._use_environment(copy, recipe)
            elif (command := self.config["setup"]) and copy.needs_setup(command):
                self._send({"type": "notice", "level": "info", "message": f"{self.name}: running setup"})
                if output := (yield from wait_for(self._jobs.submit(copy.run_setup, command, self.env))):
                    raise Unusable("setup", f"its setup failed: {output.splitlines()[-1].rstrip('.')}", output)
            if self.workspace:  # on the supervisor's own disk, the supervisor does this
                yield from wait_for(self._jobs.submit(self.workspace.open, self.project))
        finally:
            copy.unlock()
        if not (began := self.paths.internal / "began").exists():
            began.touch()  # what is newer than this, the run has written

    def _use_environment(self, copy: ProjectCopy, recipe: Recipe) -> Generator[None, None, None]:
        given = None
        if self.name in recipe.own_python:
            self._find_python()
            given = self.python
        try:
            environment = yield from wait_for(self._jobs.submit(Environment, copy, recipe, given, self.env))
            if not environment.is_built:
                said = f"{self.name}: building an environment with {environment.contents}. That can take minutes"
                self._send({"type": "notice", "level": "info", "message": said})
                yield from wait_for(self._jobs.submit(environment.build))
        except BuildFailed as failure:
            raise Unusable("setup", *failure.args) from None
        for warning in environment.warnings():
            self._send({"type": "notice", "message": f"{self.name}: {warning}"})
        self.python, self.env = str(environment.python), environment.activated()

    def close_workspace(self) -> None:
        if self.workspace and self.copy and self.lock is not None:
            with suppress(OSError):
                self.workspace.close(self.project)

    def _find_python(self) -> None:
        given = os.path.expanduser(self.python)
        found = shutil.which(os.path.join(self.project, given) if "/" in given else given, path=self.env.get("PATH"))
        if not found:
            fix = "Give the right path as `python` in the spec, or leave that out and write `setup: auto`"
            raise Unusable("python", f"it has no {self.python}. {fix}")
        self.python = found

    def _versions(self) -> dict[str, str | None]:
        command = [self.python, "-c", _VERSIONS]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd="/", env=self.env)
        if done.returncode:
            raise Unusable("python", f"{self.python} does not run there, or is older than 3.10", done.stderr[-3000:])
        versions = dict(json.loads(done.stdout.splitlines()[-1]))
        if not versions["TensorFlow"] and not self.config["raw"]:
            fix = "Write `setup: auto` in the spec to have it installed, or name another `python` there"
            if not self.copy:  # no setup runs on this machine, or under a scheduler
                fix = "Install it, or name another interpreter with --python"
            raise Unusable("versions", f"{self.python} has no TensorFlow there. {fix}")
        return versions
