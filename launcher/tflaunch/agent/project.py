"""A remote host's copy of the project: receiving what has changed, and running `setup`."""

import hashlib
import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tflaunch import processes
from tflaunch.store import transfer
from tflaunch.store.files import read_end, write_atomically
from tflaunch.store.locks import Lock
from tflaunch.store.paths import RunPaths
from tflaunch.wire import targets
from tflaunch.wire.messages import FileChunk, ProjectListing


class ProjectCopy:
    """Runs of one project share it, and so may hosts with a common home folder. They take turns to change it."""

    def __init__(self, workdir: Path, shipment: ProjectListing) -> None:
        self._state = workdir / "projects" / shipment["key"]
        self.root, self._files = self._state / "files", shipment["files"]
        self.folder = Path(os.path.normpath(self.root / shipment["project"]))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.environments, self.setup_log = self._state / "environments", self._state / "setup.log"
        self._index: dict[str, list[list[int]]] = {}  # what each file was at its source, and is here
        self.lock = Lock(self._state / "lock")
        self._setup: subprocess.Popen[bytes] | None = None

    def unlock(self) -> None:
        if self._setup and self._setup.poll() is None:
            processes.send(-self._setup.pid)
        if self.lock.fd is not None:
            with suppress(OSError):
                write_atomically(self._state / "index.json", json.dumps(self._index).encode())
            self.lock.close()

    def _stamp(self, name: str) -> list[int] | None:
        with suppress(OSError):
            stat = (self.root / name).stat()
            return [stat.st_size, stat.st_mtime_ns]
        return None

    def is_as_sent(self, path: Path) -> bool:
        name = os.path.relpath(path, self.root)
        return name in self._index and self._index[name][1] == self._stamp(name)

    def needed(self, *, keep_changes: bool = False) -> list[str]:
        """With `keep_changes`, a file that has changed only here is not put back."""
        with suppress(OSError, ValueError):
            self._index = json.loads((self._state / "index.json").read_bytes())
        for name in self._index.keys() - self._files.keys():
            path = transfer.inside(self.root, name)
            path.unlink(missing_ok=True)
            del self._index[name]
            with suppress(OSError):  # a file may take the name of its folder
                for folder in path.parents:
                    if self.folder in folder.parents:
                        folder.rmdir()
        if keep_changes:
            return [name for name, source in self._files.items() if self._index.get(name, [None])[0] != source]
        return [name for name, source in self._files.items() if self._index.get(name) != [source, self._stamp(name)]]

    def receive(self, chunk: FileChunk) -> None:
        if transfer.receive(self.root, chunk):
            self._index[chunk["name"]] = [self._files[chunk["name"]], self._stamp(chunk["name"]) or []]

    def pin_sources(self, paths: RunPaths, launch: int, target: str) -> None:
        """A later run of the project may replace them before this one's workers have read them."""
        notebook = os.path.relpath(self.folder / target, self.root) if targets.kind(target) == "notebook" else None
        for name in (name for name in self._files if name.endswith(".py") or name == notebook):
            if not (pinned := paths.pinned_source(launch, os.path.realpath(self.root / name))).exists():
                pinned.parent.mkdir(exist_ok=True)
                write_atomically(pinned, (self.root / name).read_bytes())
        if targets.SENT_CALL in self._files:
            os.replace(self.root / targets.SENT_CALL, paths.call)

    def _setup_mark(self, command: str) -> tuple[Path, bytes]:
        """`pip install -r requirements.txt` changes when that file does."""
        words = {word.strip("'\";").removeprefix("./") for word in command.split()}
        files = (self.root / name for name in sorted(self._files))
        named = [path.read_bytes() for path in files if os.path.relpath(path, self.folder) in words]
        digest = hashlib.sha256(b"\0".join([command.encode(), *named])).digest()
        return self._state / f"setup-{socket.gethostname()}", digest

    def needs_setup(self, command: str) -> bool:
        mark, digest = self._setup_mark(command)
        return not mark.exists() or mark.read_bytes() != digest

    def run_setup(self, command: str, env: dict[str, str]) -> str | None:
        """What it printed last, if it fails. It is given to sh as a file, to stay off the command line."""
        write_atomically(script := self._state / "setup.sh", command.encode())
        if failure := self.run(["sh", "-e", script], env):
            return failure
        write_atomically(*self._setup_mark(command))
        return None

    def run(self, command: list[str | Path], env: dict[str, str], *locks: int) -> str | None:
        """Run a step of a setup, which `unlock` cuts short. Returns what it printed last, if it fails."""
        with open(self.setup_log, "wb") as log:
            self._setup = processes.start(command, stdout=log, stderr=log, cwd=self.folder, env=env, pass_fds=locks)
        if self._setup.wait():
            return read_end(self.setup_log, 3000).strip() or f"exit code {self._setup.returncode}"
        return None
