"""A private home and project folder in which tests use tflaunch as a user would."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/support/scripts"
TFLAUNCH = str(Path(sys.executable).with_name("tflaunch"))
PATIENCE = 240
OLDEST_PYTHON = ROOT / ".venv/oldest-python/bin/python"
# A line for a script: the fault of counting every worker alike, however many rows it has.
EQUAL_SHARES = (
    "from tflaunch.worker.step import cut; "
    "cut.share_of_rows = lambda count, rows: 1 / int(os.environ['TFLAUNCH_WORLD_SIZE'])"
)


def thorough(*values, **options):
    """Parameters that the default run leaves out."""
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


def warnings_in(output, word="warning"):
    """The lines that warn, but for that of slow input, which a busy machine can bring about."""
    return [line for line in output.splitlines() if word in line and "input is the bottleneck" not in line]


def until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def need(present, what):
    """Skip where something is missing, except in CI, which must have it."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def largest_gap(first, second):
    """Between two .npz files, or dicts of arrays."""
    first, second = (dict(np.load(one)) if isinstance(one, Path) else one for one in (first, second))
    assert first.keys() == second.keys() and first
    assert all(first[key].shape == second[key].shape for key in first)
    return float(np.max([np.max(np.abs(first[key].astype(float) - second[key]), initial=0) for key in first]))


def weights(path):
    """Of a .keras file, read without TensorFlow."""
    found = {}
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
        file["layers"].visititems(
            lambda name, item: found.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None
        )
    return found


class Lab:
    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.project.mkdir(parents=True)
        inherited = {key: value for key, value in os.environ.items() if key not in ("VIRTUAL_ENV", "CONDA_PREFIX")}
        self.env = {**inherited, "TFLAUNCH_HOME": str(self.home)}
        self.prefix = []
        self.started = []

    def write(self, name, source):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return name

    def copy(self, *names):
        for name in names:
            copy = shutil.copytree if (SCRIPTS / name).is_dir() else shutil.copy
            copy(SCRIPTS / name, self.project / name)
        return names[0]

    def start(self, *args, program=TFLAUNCH, env=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": self.project, **options}
        process = subprocess.Popen(
            [*self.prefix, program, *map(str, args)], env=self.env | dict(env), text=True, **options
        )
        self.started.append(process)
        return process

    def run(self, *args, code=0, **options):
        return self.finish(self.start(*args, **options), code)

    def finish(self, process, code=0):
        output = process.communicate(timeout=3 * PATIENCE)[0]
        assert process.returncode == code, output
        return output

    def python(self, *args, **options):
        """Stock Keras in one process, with none of tflaunch loaded."""
        return self.run(*args, program=sys.executable, **options)

    def reaches(self, prefix, address, port):
        """Whether a connection can be made from the network that `prefix` enters."""
        family = "AF_INET6" if ":" in address else "AF_INET"
        probe = f"import socket; s = socket.socket(socket.{family}); s.settimeout(1); print(s.connect_ex(({address!r}, {port})))"
        return subprocess.check_output([*prefix, sys.executable, "-c", probe], text=True).strip() == "0"

    def status(self, *name):
        return json.loads(self.run("status", *name, "--json"))

    def folder(self):
        return until(lambda: next(self.home.glob("runs/*/events.jsonl"), None)).parent

    def events(self, type):
        lines = (self.folder() / "events.jsonl").read_text().splitlines(keepends=True)
        return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["type"] == type]

    def wait_for(self, type, condition=lambda event: True):
        def found():
            ended = [
                event for event in self.events("state")[-1:] if event["state"] in ("failed", "succeeded", "stopped")
            ]
            event = next(filter(condition, self.events(type)), None)
            restarted = ended and self.events("supervisor")[-1]["time"] >= ended[0]["time"]
            assert event or not ended or restarted, f"the run ended before {type}: {self.events('failure')}"
            return event

        return until(found)

    def wait_for_beats(self):
        """Until the agents have reported three more times, and so have passed on what the supervisor last sent."""
        seen = len(self.events("progress"))
        until(lambda: len(self.events("progress")) > seen + 2)

    def processes(self):
        """Those that this lab's commands have started, however detached."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.environ().get("TFLAUNCH_HOME", "")).is_relative_to(self.home) and is_alive(process.pid):
                    found.append(process)
        return found

    def assert_no_processes(self, timeout=30):
        until(lambda: not self.processes(), timeout)

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self.started:
            process.kill()
            process.communicate() if process.stdout and not process.stdout.closed else process.wait()

    def script(self, source, *, top=""):
        """A short training script. `top` runs before any import of TensorFlow."""
        self.copy("basics.py")
        imports = "import os, time, keras, numpy as np, tensorflow as tf\nfrom basics import *\n"
        return self.write("script.py", textwrap.dedent(top) + "\n" + imports + textwrap.dedent(source))

    def gap(self, other="alone", ranks=(0, 1)):
        """Between what `basics.save` wrote on some ranks and in another run."""
        return max(largest_gap(*(self.project / f"result-{name}.npz" for name in (rank, other))) for rank in ranks)


def against_one_process(lab, source, *flags):
    """The output of two workers, which must both save what plain `python` saves."""
    script = lab.script(source)
    alone = lab.start(script, program=sys.executable)
    output = lab.run("up", "-n", 2, *flags, script)
    lab.finish(alone)
    assert lab.gap() < 1e-5
    return output


def made_once(tmp_path_factory, name, make):
    """The project folder of a lab that was given to `make`, by whichever of pytest's processes asked first."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "made").exists():
            shutil.rmtree(folder, ignore_errors=True)
            with closing(Lab(folder)) as lab:
                make(lab)
            (folder / "made").touch()
    return folder / "project"
