"""Real sshd hosts on one machine, each with its own network namespace, name and disk. Needs root.

The controller has a namespace too, which holds the bridge, so nothing touches the machine's own network.
"""

from __future__ import annotations

import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import suppress
from pathlib import Path

SSHD = "/usr/sbin/sshd"
# What tflaunch needs and TensorFlow does not. The hosts' Python must do without them.
NOT_ON_HOSTS = ("tflaunch", "_editable", "_tflaunch", "typer", "pydantic", "psutil", "yaml", "pathspec", "platformdirs")
NOT_ON_HOSTS += ("ifaddr", "pynvml", "cloudpickle")


def available() -> bool:
    return os.geteuid() == 0 and os.path.exists(SSHD) and all(map(shutil.which, ("ip", "ssh", "unshare")))


def _run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def make_bare_python(folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.lower().startswith(NOT_ON_HOSTS) and "tflaunch" not in package.name:
            (packages / package.name).symlink_to(package)
    return folder / "bin/python"


class Hosts:
    """`h1`, `h2` and so on, as aliases in `ssh_config`. They cannot see the folders in `hidden`."""

    def __init__(self, folder: Path, count: int, hidden: list[Path]) -> None:
        self.folder, self.hidden = folder, hidden
        self.names = [f"h{number}" for number in range(1, count + 1)]
        self.workdir, self.ssh_config, self.known_hosts = folder / "work", folder / "ssh_config", folder / "known_hosts"
        self._prefix = f"tfl{secrets.token_hex(3)}"
        self._daemons: list[subprocess.Popen[bytes]] = []
        self.controller = self.inside("c")

    def inside(self, name: str) -> list[str]:
        """A prefix that runs a command in a host's network."""
        return ["nsenter", f"--net=/run/netns/{self._prefix}{name}"]

    def address(self, name: str) -> str:
        return f"198.18.0.{int(name[1:]) + 1}"

    def disk(self, name: str) -> Path:
        return self.folder / f"disk-{name}"

    def __enter__(self) -> Hosts:
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self) -> None:
        for path in (self.workdir, Path("/run/sshd"), *self.hidden):
            path.mkdir(parents=True, exist_ok=True)
        self.python = make_bare_python(self.folder / "python")
        for key in ("host_key", "user_key"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        for name in ("c", *self.names):
            _run("ip", "netns", "add", self._prefix + name)
            self.ip(name, "link set lo up")
        self.ip(
            "c",
            "link add hub type bridge",
            "addr add 198.18.0.1/24 dev hub",
            "addr add fd18::1/64 dev hub nodad",
            "link set hub up",
        )
        config, known = "", ""
        for name in self.names:
            # Each interface has another name, and every host owns one same address, as with a container bridge.
            self.ip(
                "c",
                f"link add {name} type veth peer name eth{name} netns {self._prefix}{name}",
                f"link set {name} master hub up",
            )
            self.ip(name, "link add common type bridge", "addr add 198.19.0.1/24 dev common", "link set common up")
            self.ip(
                name,
                f"addr add {self.address(name)}/24 dev eth{name}",
                f"addr add fd18::1{name[1:]}/64 dev eth{name} nodad",
            )
            self.ip(name, f"link set eth{name} up")
            config += f"Host {name}\n  HostName {self.address(name)}\n"
            known += f"{self.address(name)},fd18::1{name[1:]} {(self.folder / 'host_key.pub').read_text()}"
            self.start(name)
        self.known_hosts.write_text(known)
        self.ssh_config.write_text(
            f"{config}Host *\n  User root\n  IdentityFile {self.folder}/user_key\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            f"  UserKnownHostsFile {self.known_hosts}\n  GlobalKnownHostsFile /dev/null\n  StrictHostKeyChecking yes\n"
        )

    def ip(self, name: str, *commands: str) -> None:
        for command in commands:
            _run("ip", "-n", self._prefix + name, *command.split())

    def start(self, name: str, shell: str = "/bin/sh") -> None:
        """Its login shell prints a banner, as many do."""
        self.disk(name).mkdir(exist_ok=True)
        settings, pid_file = self.folder / f"sshd-{name}", self.folder / f"pid-{name}"
        pid_file.unlink(missing_ok=True)
        settings.write_text(
            f"HostKey {self.folder}/host_key\nAuthorizedKeysFile {self.folder}/user_key.pub\nPidFile {pid_file}\n"
            f"UsePAM no\nStrictModes no\nPasswordAuthentication no\nSetEnv HOME={self.workdir} LANG=C.UTF-8\n"
            f'ForceCommand printf \'Welcome\\n{{"type": 1}}\\nno end of line\'; exec {shell} -c "$SSH_ORIGINAL_COMMAND"\n'
        )
        steps = [["hostname", name], ["mount", "--bind", self.disk(name), self.workdir]]
        steps += [["mount", "-t", "tmpfs", "none", folder] for folder in self.hidden]
        script = " && ".join(shlex.join(map(str, step)) for step in [*steps, ["exec", SSHD, "-D", "-f", settings]])
        daemon = subprocess.Popen([*self.inside(name), "unshare", "--mount", "--uts", "sh", "-c", script], cwd="/")
        self._daemons.append(daemon)
        while not pid_file.exists():
            if daemon.poll() is not None:
                sys.exit(f"the sshd of {name} did not start")
            time.sleep(0.01)

    def pids(self, name: str) -> list[int]:
        return list(map(int, _run("ip", "netns", "pids", self._prefix + name).split()))

    def strays(self, name: str) -> list[str]:
        """All that runs on a host beside sshd."""
        commands = []
        for pid in self.pids(name):
            with suppress(OSError):
                commands.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
        return [command for command in commands if command and not command.startswith(("sshd", SSHD))]

    def crash(self, name: str) -> None:
        while pids := self.pids(name):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def destroy(self, name: str) -> None:
        self.crash(name)
        shutil.rmtree(self.disk(name))

    def connect(self, name: str, connected: bool) -> None:
        self.ip("c", f"link set {name} {'up' if connected else 'down'}")

    def __exit__(self, *error: object) -> None:
        for name in ("c", *self.names):
            with suppress(subprocess.CalledProcessError):
                self.crash(name)
                _run("ip", "netns", "delete", self._prefix + name)
        for daemon in self._daemons:
            daemon.wait()

    def spec(self, *hosts: object, **more: object) -> dict[str, object]:
        return {"hosts": list(hosts), "ssh": {"config": str(self.ssh_config)}, "python": str(self.python), **more}
