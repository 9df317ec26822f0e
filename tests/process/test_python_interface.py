"""`tflaunch.launch` and its `Run`, with targets that do not train."""

import dataclasses
import functools
import multiprocessing
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest

import tflaunch
from lab import until
from tflaunch.api import keywords
from tflaunch.cli.options import WORKER_ONLY
from tflaunch.runs.flags import Flags


@pytest.fixture(autouse=True)
def inside(light, monkeypatch):
    monkeypatch.chdir(light.project)
    monkeypatch.delitem(sys.modules, "keras", raising=False)  # or the workers would load it, as an earlier test has
    for key in ("TFLAUNCH_HOME", "TFLAUNCH_COLD_START"):
        monkeypatch.setenv(key, light.env[key])


def test_a_function_gets_its_arguments_and_gives_the_chiefs_value(capsys):
    offset = 10

    def work(first, *, second):
        print("working as", os.environ["TFLAUNCH_RANK"])
        return first + second + offset, os.environ["TFLAUNCH_RANK"], os.environ["MODE"]

    run = tflaunch.launch(work, args=[1], kwargs={"second": 2}, workers=2, env={"MODE": 5}, hang_timeout=90, gpus=[])
    assert run.result() == (13, "0", "5") == tflaunch.Run("work-1").result(quiet=True)
    assert run.wait().exit_code == 0 and capsys.readouterr().out.count("working as") == 1
    assert run.logs(rank=1, attempt=0) == "working as 1\n" and "working as 0" in run.logs()
    with pytest.raises(tflaunch.UsageError, match="keeps the arguments"):
        run.restart([3])
    assert run.restart(fresh=True).result()[0] == 13


def test_a_live_run_is_scaled_stopped_and_continued(light):
    def hold():
        while not os.path.exists("go"):
            time.sleep(0.02)
        return os.environ["TFLAUNCH_WORLD_SIZE"]

    run = tflaunch.launch(hold, name="held")
    until(lambda: run.status().state == "running")
    with pytest.raises(TimeoutError, match="goes on"):
        run.wait(0.1)
    assert "in hold" in until(lambda: "in hold" in (said := run.stacks()) and said) and run.fetch().files == []
    assert len(run.scale(2).workers) == 2 == len(light.status("held")["workers"])
    assert run.down().state == "stopped" and run.status() == light.status("held")
    with pytest.raises(tflaunch.RunFailed, match="held stopped"):
        run.result()
    Path("go").touch()
    assert run.restart().result() == "2"


def test_a_failure_is_raised_with_its_traceback():
    run = tflaunch.launch(functools.partial(lambda number: 1 / number, 0), max_restarts=0)
    assert run.wait(quiet=True).exit_code == 1
    with pytest.raises(tflaunch.RunFailed, match=r"(?s)1 / number.*ZeroDivisionError"):
        run.result()


def test_a_value_that_cannot_be_pickled_costs_no_second_attempt():
    run = tflaunch.launch(lambda: threading.Lock())
    with pytest.raises(tflaunch.RunFailed, match="has succeeded, but the function's return value cannot be pickled"):
        run.result()
    assert run.status().restarts == 0


@pytest.mark.parametrize("target", ["pkg/job.py", Path("pkg/job.py"), "pkg.job", "-m pkg.job"], ids=repr)
def test_a_script_or_a_module_gets_a_command_line(light, target):
    light.write("pkg/job.py", "import sys; print(sys.argv[1:], repr(__package__))")
    run = tflaunch.launch(target, args=["--lr", 0.5])
    assert run.result() is None
    assert run.logs(0, 0) == f"['--lr', '0.5'] {'pkg' if 'pkg.job' in str(target) else None!r}\n"


def test_a_function_of_the_projects_own_module_is_imported_from_there(light):
    light.write("src/models.py", "class Box:\n    pass\ndef build():\n    return Box()")
    driver = "import sys, tflaunch; sys.path.append('src'); import models\n"
    driver += "class Mine: pass\n"
    driver += "box, mine = tflaunch.launch(lambda: (models.build(), Mine())).result()\n"
    driver += "assert (type(box), type(mine)) == (models.Box, Mine)"
    light.python("-c", driver)


def test_a_function_can_spawn_processes():
    def spawn():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply_async(abs, [-3]).get(60)

    assert tflaunch.launch(spawn, max_restarts=0).result() == 3


def test_a_worker_cannot_launch(light):
    output = light.run(
        "up", "--max-restarts", 0, light.write("a.py", "import tflaunch; tflaunch.launch('a.py')"), code=1
    )
    assert "would start another from each" in output and len(list(light.home.glob("runs/*"))) == 1


LOCK = threading.Lock()


def uses_a_lock():
    lock = LOCK
    return lambda: lock


@pytest.mark.parametrize(
    ("target", "given", "said"),
    [
        (uses_a_lock(), {}, "the variable `lock` cannot be pickled"),
        (print, {"args": [LOCK]}, "args[0] cannot be pickled"),
        (lambda: 0, {"args": [1]}, "do not fit"),
        (lambda: (yield), {}, "does not run it"),
        (print, {"args": "--epochs 5"}, "give a list or a tuple"),
        (print, {"workers": 0}, "workers: 0 is not a whole number from 1 to 1024"),
        (print, {"seed": 1.5}, "seed: 1.5 is not a whole number"),
        (print, {"worker": 2}, "Did you mean 'workers'?"),
        (print, {"raw": "no"}, "neither True nor False"),
        (print, {"raw": True}, "cannot run a function"),
        (print, {"compress": "zip"}, "--compress"),
        ("missing.py", {}, "cannot read the script missing.py"),
        ("missing", {}, "neither in"),
        (5, {}, "cannot launch"),
    ],
)
def test_bad_input_starts_nothing(light, target, given, said):
    with pytest.raises(tflaunch.UsageError, match=re.escape(said)):
        tflaunch.launch(target, **given)
    assert not list(light.home.glob("runs/*"))


def test_each_option_of_up_is_a_keyword():
    others = {"script", "args", "workers", *WORKER_ONLY}
    assert keywords.Options.__annotations__.keys() == {field.name for field in dataclasses.fields(Flags)} - others


def test_importing_the_package_loads_nothing_else(light):
    code = "import sys; before = set(sys.modules); import tflaunch; print(set(sys.modules) - before)"
    assert light.python("-c", code) == "{'tflaunch'}\n"
