"""Building the virtual environment of `setup: auto` on a host, or finding the one that was built before.

An environment is never changed once it is whole. Other versions or requirements get another folder, so a live run
keeps what it began with.
"""

import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tflaunch.agent import gpus
from tflaunch.agent.project import ProjectCopy
from tflaunch.config.recipe import Recipe
from tflaunch.store.files import try_lock, write_atomically

_WHOLE = "tflaunch-built"  # written last. It holds the build's warning, and its time is that of the latest use.
_IN_USE = "tflaunch-in-use"  # locked, shared, by each agent that uses the environment and by a build's processes
_PROBE = """
import importlib.util as u, json, os, sys
print("\\n" + json.dumps(["%d.%d" % sys.version_info[:2], os.path.realpath(sys.executable), bool(u.find_spec("ensurepip"))]))
"""
_NO_NETWORK = "NewConnectionError|ConnectTimeoutError|ReadTimeoutError|ProxyError|SSLError"


class BuildFailed(Exception):
    """Its arguments are the cause with its fix, and perhaps what was printed last."""


@dataclass(frozen=True)
class Interpreter:
    program: str
    version: str  # such as 3.11
    real_path: str
    has_pip: bool  # to put into an environment. Debian packages that part separately.


class Environment:
    """Made and built under the lock of the project's copy. It counts as in use until the agent ends."""

    def __init__(self, copy: ProjectCopy, recipe: Recipe, python: str | None, env: dict[str, str]) -> None:
        self._copy, self._recipe, self._env = copy, recipe, env
        self._base = choose_interpreter(recipe, python, env)
        self._has_cuda = sys.platform == "linux" and bool(gpus.present())
        # Hosts that share a home folder share what suits them both.
        self._shelf = copy.environments / _digest(platform.machine(), platform.libc_ver(), self._has_cuda)
        wanted = recipe.tensorflow, recipe.keras, recipe.extras, asdict(recipe.requirements)
        self._prefix = _digest(self._base.real_path, self._base.version, wanted) + "-"
        self._shelf.mkdir(parents=True, exist_ok=True)
        built = (mark.parent for mark in self._shelf.glob(f"{self._prefix}*/{_WHOLE}"))
        found = next((folder for folder in built if (folder / "bin/python").exists()), None)
        self.is_built = bool(found)
        # A new name for each try, since the pip of an agent that was killed may still be writing.
        self.folder = found or Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._shelf))
        self.python = self.folder / "bin/python"
        self._hold = os.open(self.folder / _IN_USE, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._hold, fcntl.LOCK_SH)
        if found:
            os.utime(found / _WHOLE)

    @property
    def contents(self) -> str:
        parts = [f"Python {self._base.version}", self._recipe.pins, *["the CUDA libraries"] * self._has_cuda]
        return ", ".join([*parts, *self._recipe.requirements.sources])

    def activated(self) -> dict[str, str]:
        """The variables under which a script's subprocesses find this environment's programs."""
        path = os.pathsep.join([str(self.python.parent), self._env.get("PATH", os.defpath)])
        return {**self._env, "PATH": path, "VIRTUAL_ENV": str(self.folder)}

    def warnings(self) -> list[str]:
        has, wanted = self._base.version, self._recipe.pythons[0]
        other = (
            f"its environment has Python {has}, and this machine has {wanted}. A function can be sent only to the same"
        )
        return [*[other] * (has != wanted), *(self.folder / _WHOLE).read_text().splitlines()]

    def build(self) -> None:
        self._remove_others()
        try:
            warning = self._install()
        except (BuildFailed, OSError):
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        write_atomically(self.folder / _WHOLE, warning.encode())
        self.is_built = True

    def _remove_others(self) -> None:
        """All that are not in use, but the latest whole one, since a user may go back and forth."""
        whole = sorted(self._shelf.glob(f"*/{_WHOLE}"), key=lambda mark: mark.stat().st_mtime_ns)
        for folder in set(self._shelf.iterdir()) - {self.folder, *(mark.parent for mark in whole[-1:])}:
            with suppress(OSError):
                if (lock := try_lock(folder / _IN_USE)) is not None:
                    os.close(lock)
                    (folder / _WHOLE).unlink(missing_ok=True)
                    shutil.rmtree(folder)

    def _install(self) -> str:
        """Returns a warning, if there is one."""
        recipe, wanted = self._recipe, self._recipe.requirements
        if output := self._copy.run([self._base.program, "-I", "-m", "venv", self.folder], self._env, self._hold):
            cause = f"{self._base.program} cannot make a virtual environment: {_complaint(output)}"
            raise BuildFailed(f"{cause}. {_venv_advice(self._base)}", output)
        pins = [f"tensorflow{'[and-cuda]' * self._has_cuda}=={recipe.tensorflow}", f"keras=={recipe.keras}"]
        (constraints := self.folder / "constraints.txt").write_text("\n".join(wanted.constraints), "utf-8")
        # Once one line has a hash, pip wants one on every line, so those go first and alone.
        output = self._pip(wanted.hashed, "--no-deps") if wanted.hashed else None
        if output := output or self._pip([*pins, *recipe.extras, *wanted.packages], "-c", constraints):
            raise BuildFailed(self._explain(output), output)
        if wanted.itself and (output := self._pip(["-e ."], "--no-deps")):
            return f"pip cannot install the project itself, so only its dependencies are there ({_complaint(output)})"
        return ""

    def _pip(self, lines: list[str], *options: str | Path) -> str | None:
        """The lines go in a file, since the address of an index may hold a password."""
        listing = self.folder / "requirements.txt"
        listing.write_text("\n".join([*self._recipe.requirements.options, *lines]), "utf-8-sig")
        quietly = ["--no-input", "--disable-pip-version-check", "--progress-bar=off", "--no-color"]
        command: list[str | Path] = [self.python, "-I", "-m", "pip", "install", "--no-user", *quietly, *options]
        return self._copy.run([*command, "-r", listing], self.activated(), self._hold)

    def _explain(self, output: str) -> str:
        recipe, base = self._recipe, self._base
        asks = " and ".join(recipe.requirements.sources) or "the requirements"
        missing = re.search(r"No matching distribution found for ([\w.-]+)(\S*)", output)
        system = f"Python {base.version} on {platform.system()} {platform.machine()}"
        if "No space left on device" in output or "Disk quota exceeded" in output:
            return "its disk is too full for an environment. Free some space there, or set `workdir` to a larger disk"
        if re.search(_NO_NETWORK, self._copy.setup_log.read_text(errors="replace")) and missing:
            return "pip cannot reach its package index from there. Give PIP_INDEX_URL or HTTPS_PROXY under `env`"
        if "ResolutionImpossible" in output:
            causes = output.partition("The conflict is caused by:")[2].partition("To fix this")[0].splitlines()
            said = "; ".join(filter(None, map(str.strip, causes)))[:400] or _complaint(output)
            return f"the requirements contradict each other, or {recipe.pins} ({said}). Loosen them in {asks}"
        if missing and missing[1].lower() in ("tensorflow", "keras"):
            fix = f"Install Python {recipe.pythons[0]} there" if base.version != recipe.pythons[0] else ""
            fix = fix or "Install a version here that has a wheel for that host"
            return f"pip finds no {missing[1]}{missing[2]} for {system}. {fix}, or write your own `setup`"
        if missing:
            return f"pip finds no {missing[1]}{missing[2]} for {system}. Correct it in {asks}"
        fix = f"Correct {asks}, and check that the files named there are sent to the hosts"
        if recipe.requirements.packages == ["-e ."]:
            fix = "Make the project installable with `pip install -e .`, or list what it needs in a requirements.txt"
        return f"pip failed: {_complaint(output)}. {fix}. Its output is in {self._copy.setup_log} there"


def choose_interpreter(recipe: Recipe, given: str | None, env: dict[str, str]) -> Interpreter:
    names = [given] if given else [*(f"python{version}" for version in recipe.pythons), "python3", "python"]
    programs = filter(None, (shutil.which(name, path=env.get("PATH")) for name in names))
    found = list(filter(None, (_probe(program, env) for program in programs)))
    fit = [one for version in recipe.pythons for one in found if one.version == version]
    if not fit:
        has = " and ".join(dict.fromkeys(f"Python {one.version}" for one in found)) or "no Python that runs"
        raise BuildFailed(
            f"{f'its {given} is' if given else 'it has'} {has}, which does not suit {recipe.pins}. "
            f"Install Python {recipe.pythons[0]} there, and give its path as `python` in the spec if it is not on the PATH"
        )
    if chosen := next((one for one in fit if one.has_pip), None):
        return chosen
    raise BuildFailed(f"{fit[0].program} has no ensurepip, so it cannot make an environment. {_venv_advice(fit[0])}")


def _probe(program: str, env: dict[str, str]) -> Interpreter | None:
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        command = [program, "-I", "-c", _PROBE]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env, cwd="/", check=True)
        return Interpreter(program, *json.loads(done.stdout.splitlines()[-1]))
    return None


def _venv_advice(python: Interpreter) -> str:
    return f"On Debian or Ubuntu, run `apt install python{python.version}-venv` there, or else name another `python`"


def _complaint(output: str) -> str:
    """The line that says most. pip ends with hints, and a build backend's own error comes before pip's."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"(?i)[\w.]*error:", line) and "subprocess-exited" not in line]
    return re.sub(r"(?i)^error: ", "", (errors or lines[-1:])[0])[:300].rstrip(".")


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
