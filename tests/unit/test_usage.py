"""The agent's samples of a process."""

import math
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from tflaunch.agent import usage
from tflaunch.agent.workers import WorkerProcess


@pytest.fixture
def frozen():
    with subprocess.Popen(["sleep", "999"]) as process:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        yield process.pid
        process.kill()


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_sample_agrees_with_psutil(monkeypatch, frozen, platform):
    monkeypatch.setattr(usage, "sys", SimpleNamespace(platform=platform))
    own = psutil.Process()
    before, ours, after = sum(own.cpu_times()[:2]), usage.sample(own.pid), sum(own.cpu_times()[:4])
    assert math.floor(before) <= ours.cpu_seconds <= after + 0.01  # Linux's ps counts whole seconds
    assert ours.memory == pytest.approx(own.memory_info().rss, rel=0.1)
    assert (ours.stopped, usage.sample(frozen).stopped) == (False, True)
    with subprocess.Popen(["true"]) as gone:
        pass
    assert usage.sample(gone.pid) is None


def test_a_frozen_worker_does_not_count_as_waiting(tmp_path, frozen):
    worker = WorkerProcess(0, 1, 0, tmp_path, tmp_path, pid=frozen, progress={"waiting": "peers"}, reported_at=math.inf)
    assert worker.row()["waiting"] == "peers"
    worker.sample(time.monotonic())
    assert worker.row()["waiting"] is None


@pytest.mark.parametrize("ends", ["parent", "child"])
def test_a_process_may_end_while_its_children_are_listed(monkeypatch, ends):
    script = "sleep 999 & echo $!; wait; echo gone; exec sleep 999"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as parent:
        child, scandir = int(parent.stdout.readline()), os.scandir

        def end_first(folder):
            if ends == "parent" and str(folder) == f"/proc/{parent.pid}/task":
                parent.kill()
                parent.wait()
            elif str(folder) == f"/proc/{child}/task":
                os.kill(child, signal.SIGKILL)
                parent.stdout.readline()
            return scandir(folder)

        try:
            assert usage.descendants(parent.pid) == [child]
            monkeypatch.setattr(os, "scandir", end_first)
            assert usage.descendants(parent.pid) == ([] if ends == "parent" else [child])
            assert usage.sample(parent.pid if ends == "parent" else child) is None
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
