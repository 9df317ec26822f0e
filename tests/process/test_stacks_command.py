"""`tflaunch stacks`, and the stacks that `down --now` leaves in the logs."""

import json
import os
import signal
import subprocess
import sys

import pytest

from command_line import call
from groups import Group, ends
from lab import until
from stored_runs import make_run
from tflaunch.agent import stacks, usage
from tflaunch.agent.workers import WorkerProcess
from tflaunch.backends.kubernetes import backend as kubernetes
from tflaunch.backends.kubernetes.kubectl import Kubectl
from tflaunch.backends.kubernetes.manifests import INDEX
from tflaunch.backends.kubernetes.submission import Submission
from tflaunch.errors import Unanswered

# Rank 0 waits in Python, beside a thread. Rank 1 waits in C, and holds the GIL.
STUCK = """
    import ctypes, os, threading, time

    def load_rows():
        threading.Event().wait()

    def deadlock(rank):
        open(f"began-{rank}", "w").close()
        while rank == "1":
            ctypes.PyDLL(None).pause()
        while not os.path.exists("go"):
            time.sleep(0.02)

    threading.Thread(target=load_rows, daemon=True).start()
    deadlock(os.environ["TFLAUNCH_RANK"])
"""


def begin(lab, *options, workers=2):
    lab.run("up", "--detach", "-n", workers, *options, lab.write("job.py", STUCK))
    until(lambda: len(list(lab.project.glob("began-*"))) == workers)


def test_each_rank_shows_its_place_and_the_run_goes_on_until_down_logs_the_same(light):
    begin(light, "--hang-timeout", "1s")
    light.write("job.py", "edited\n" * 30)
    for _ in range(2):
        first, second = call(light, "stacks").split("--- rank ")[1:]
        assert first.count("in deadlock") == second.count("in deadlock") == 1 and "in load_rows" in first
        assert '>   deadlock(os.environ["TFLAUNCH_RANK"])' in first and "script.py" not in first
    light.run("down", "--now")
    assert len(light.events("attempt")) == 1 and not light.events("failure") and not light.events("notice")
    assert all("in deadlock" in path.read_text() for path in light.folder().glob("logs/attempt-0/*"))
    assert "has stopped, so it has no workers" in call(light, "stacks", code=2)
    assert not os.listdir(light.folder() / ".tflaunch/requests")
    light.assert_no_processes()


def test_a_worker_that_is_busy_in_python_bears_being_asked_again_and_again(light):
    """A dump from a signal handler would crash this one, about one time in twenty."""
    source = """
        import threading
        def count(depth):
            return sum(map(count, range(depth))) if depth else 1
        def spin():
            while True:
                count(5)
        threading.Thread(target=spin, name="spinner", daemon=True).start()
        open("began", "w").close()
        spin()
    """
    light.run("up", "--detach", "-n", 1, light.write("job.py", source))
    until((light.project / "began").exists)
    assert all("The thread spinner" in call(light, "stacks") for _ in range(10))
    assert not light.events("failure")


def taken(worker, **options):
    steps = stacks.take(worker, raw=False, **options)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def test_a_stopped_worker_is_woken_only_for_its_end_and_one_without_a_handler_gets_no_signal(tmp_path):
    (stack := tmp_path / "stack").touch()
    source = "import faulthandler as f, os, signal as s, sys; print(flush=True); input(); "
    source += "f.register(s.SIGUSR2, open(sys.argv[1], 'a')); os.kill(os.getpid(), s.SIGSTOP); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", source, stack], **pipes) as process:
        try:
            worker = WorkerProcess(0, 0, 0, tmp_path, stack, pid=process.pid)
            process.stdout.readline()
            assert "does not answer" in taken(worker, may_wake=False)[1]
            process.stdin.write(b"\n")
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            assert "it is stopped" in taken(worker, may_wake=False)[1] and usage.sample(process.pid).stopped
            assert "in <module>" in taken(worker, may_wake=True)[0]
        finally:
            process.kill()


def test_on_kubernetes_the_pod_of_rank_0_is_asked(lab):
    pod = {"kind": "Pod", "status": {"containerStatuses": [{"name": "worker", "state": {"running": {}}}]}}
    pod["metadata"] = {"name": "job-0-abc", "uid": "1", "creationTimestamp": "", "annotations": {INDEX: "0"}}
    lab.write("pods.json", json.dumps({"items": [pod]}))
    program = lab.project / lab.write("kubectl", f'#!/bin/sh\n[ $1 = get ] && cat {lab.project}/pods.json || echo "$@"')
    program.chmod(0o755)
    Submission(Kubectl(str(program), "", None, None), 0, "job", [], 1, 0, 0).save(paths := make_run(lab, "job"))
    assert kubernetes.stacks(paths) == "exec job-0-abc --container=worker -- tflaunch stacks job"
    program.write_text("#!/bin/sh\necho Forbidden >&2; exit 1")
    with pytest.raises(Unanswered, match=r"(?s)kubectl exec.*Forbidden"):
        kubernetes.stacks(paths)


@pytest.mark.thorough
def test_a_raw_worker_is_not_signalled(light):
    begin(light, "--raw", workers=1)
    assert "under --raw" in call(light, "stacks", code=1)
    (light.project / "go").touch()
    light.run("wait")
    assert len(light.events("attempt")) == 1


@pytest.mark.thorough
def test_a_paused_supervisor_is_not_waited_for(light):
    begin(light, workers=1)
    os.kill(light.status()["supervisor_pid"], signal.SIGSTOP)
    assert "does not answer" in call(light, "stacks", code=1)
    assert not os.listdir(light.folder() / ".tflaunch/requests")


@pytest.mark.thorough
def test_rank_0_of_tflaunch_worker_asks_the_others(light):
    group = Group(light, light.write("job.py", STUCK))
    workers = [group.start(rank) for rank in range(2)]
    group.wait_for("began-0", "began-1")
    env = {"TFLAUNCH_HOME": str(workers[0].home)}
    assert call(light, "stacks", env=env).count("in deadlock") == 2
    light.run("down", "--now", env=env)
    assert all("in deadlock" in ends(worker, 130) for worker in workers)


def test_a_long_stretch_of_library_frames_is_cut_to_its_end():
    frames = [f'  File "/env/site-packages/keras/{depth}.py", line 1 in inner' for depth in range(30)]
    dump = "\n".join(["Thread 0x1 (most recent call first):", *frames, '  File "/work/train.py", line 7 in <module>'])
    lines = stacks.render(dump, lambda path, number: f"line {number} of {path}").splitlines()
    assert lines[1:3] == ['> File "/work/train.py", line 7, in <module>', ">   line 7 of /work/train.py"]
    assert lines[3] == "  [24 frames of other packages]" and "keras/0.py" in lines[-1] and len(lines) == 10


def test_fetch_says_where_the_files_of_other_runs_are(lab):
    make_run(lab, "here")
    make_run(lab, "job", scheduler="slurm", in_allocation=True)
    make_run(lab, "pods", scheduler="kubernetes")
    assert f"works on this machine. Its files are in {lab.project}" in call(lab, "fetch", "here")
    assert "shares this machine's files" in call(lab, "fetch", "job")
    assert "/checkpoints/pods-token/runs/pods" in call(lab, "fetch", "pods", code=2)
