"""What a run needs in order to succeed, and what it leaves behind. These scripts need no TensorFlow."""

import os
import signal
import time

import psutil
import pytest

from lab import is_alive, until
from tflaunch.agent.loop import SILENCE

TOP = """
        import atexit, os, signal, subprocess, sys, threading, time
        RANK, ATTEMPT = int(os.environ["TFLAUNCH_RANK"]), int(os.environ["TFLAUNCH_ATTEMPT"])
        def note(name):
            open(f"{name}-{RANK}", "w").close()
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.02)
"""
QUITTER = (
    TOP
    + """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        note(f"{sys.argv[1]}-up")
        wait_for("go")
        note(f"{sys.argv[1]}-end")
"""
)


def exist(lab, name):
    return all((lab.project / f"{name}-{rank}").exists() for rank in (0, 1))


def failures(lab, *name):
    return [(failure["rank"], failure["kind"]) for failure in lab.status(*name)["failures"]]


def start_quitters(lab, name, *options):
    lab.run("up", "-n", 2, "--detach", "--name", name, *options, lab.write("quitter.py", QUITTER), name)
    until(lambda: exist(lab, f"{name}-up"))
    return psutil.Process(lab.status(name)["supervisor_pid"])


def test_a_paused_run_goes_on(light):
    runs = {"plain": [], "raw": ["--raw"], "asleep": [], "raw-asleep": ["--raw"]}
    paused = []
    for name, options in runs.items():
        supervisor = start_quitters(light, name, "--max-restarts", 0, *options)
        paused += [supervisor, *(supervisor.children(recursive=True) if "asleep" in name else [])]
    for process in reversed(paused):
        process.suspend()
    time.sleep(SILENCE + 2)
    for process in paused:
        process.resume()
    light.write("go", "")
    for name in runs:
        light.run("wait", name)
        status = light.status(name)
        assert exist(light, f"{name}-end") and (status["attempt"], status["failures"]) == (0, [])
    light.assert_no_processes()


def test_a_script_that_answers_sigterm_with_exit_code_0_has_not_finished(light):
    start_quitters(light, "raw", "--raw")
    light.run("down", "raw")
    assert light.status("raw")["state"] == "stopped"
    start_quitters(light, "plain")
    os.kill(light.status("plain")["workers"][1]["pid"], signal.SIGTERM)
    until(lambda: failures(light, "plain"))
    light.write("go", "")
    light.run("wait", "plain")
    assert exist(light, "plain-end") and failures(light, "plain") == [(1, "killed")]


def test_each_of_pythons_ways_to_end_well_succeeds(light):
    ways = """
        if RANK == 0:
            os._exit(0)
        if RANK == 1:
            os.execlp("sh", "sh", "-c", "exit 0")
        if RANK == 2:
            threading.Thread(target=lambda: 1 / 0).start()
            atexit.register(lambda: 1 / 0)
        if RANK == 3:
            atexit.register(os._exit, 0)
            os.waitpid(os.fork() or sys.exit(0), 0)
        """
    light.run("up", "-n", 4, "--max-restarts", 0, light.write("ways.py", TOP + ways))
    cut_short = light.write("cut.py", "import ctypes; ctypes.CDLL(None)._exit(0)")
    assert "before the end of its script" in light.run("up", "--max-restarts", 0, cut_short, code=1)


def test_a_death_among_threads_pools_and_exit_hooks_is_recovered(light):
    script = """
        import concurrent.futures, multiprocessing
        worker = os.getpid()
        def work(name, attempt):
            time.sleep(0.3)
            if (RANK, ATTEMPT) == (0, attempt):
                os._exit(3) if name == "hook" else os.kill(worker, signal.SIGKILL)
            note(f"{name}-{ATTEMPT}")
        multiprocessing.get_context("fork").Process(target=work, args=("child", 2)).start()
        threading.Thread(target=work, args=("thread", 0)).start()
        concurrent.futures.ThreadPoolExecutor().submit(work, "pool", 1)
        atexit.register(work, "hook", 3)
        """
    light.run("up", "-n", 2, light.write("late.py", TOP + script))
    assert failures(light) == [(0, "killed")] * 3 + [(0, "exit")]
    assert all(exist(light, f"{name}-4") for name in ("child", "thread", "pool", "hook"))


def test_a_long_wait_for_a_thread_or_a_hook_is_told_and_can_be_stopped(light):
    script = """
        def work():
            wait_for("go")
            note("result")
        atexit.register(work) if RANK else threading.Thread(target=work, name="upload").start()
        """
    light.run("up", "-n", 2, "--detach", light.write("slow.py", TOP + script))
    for awaited in ("its thread upload", "an exit hook"):
        light.wait_for("notice", lambda event, awaited=awaited: awaited in event["message"])
    light.run("down")
    assert (light.status()["state"], failures(light)) == ("stopped", [])
    light.write("go", "")
    light.run("restart")
    assert exist(light, "result")


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_no_child_outlives_its_attempt(light, options):
    script = """
        def is_running(pid):
            return os.path.exists(f"/proc/{pid}")
        if RANK == 0:
            assert not any(map(is_running, open("pids").read().split()))
            own_session = subprocess.Popen(["sleep", "999"], start_new_session=True).pid
            twice = "setsid sleep 999 >/dev/null & echo $!"
            forked_twice = int(subprocess.run(twice, shell=True, stdout=subprocess.PIPE).stdout)
            print(own_session, forked_twice, file=open("pids", "a"), flush=True)
            note(f"forked-{ATTEMPT}")
            wait_for(f"peer-{ATTEMPT}-1")
            while is_running(open(f"peer-{ATTEMPT}-1").read() or os.getpid()):
                time.sleep(0.02)
            assert is_running(forked_twice), "the end of another worker must not take it"
            if ATTEMPT < 2:
                os.kill([os.getpid(), os.getppid()][ATTEMPT], signal.SIGKILL)
                time.sleep(999)
        else:
            wait_for(f"forked-{ATTEMPT}-0")
            print(os.getpid(), end="", file=open(f"peer-{ATTEMPT}-1", "w"), flush=True)
        """
    light.write("pids", "")
    light.run("up", "-n", 2, *options, light.write("parent.py", TOP + script))
    pids = [int(pid) for pid in (light.project / "pids").read_text().split()]
    assert failures(light) == [(0, "killed")] * 2
    assert len(pids) == 6 and not any(map(is_alive, pids))


def test_an_error_that_cannot_be_put_into_words_is_still_reported(light):
    script = """
        class Odd(Exception):
            def __str__(self):
                raise RuntimeError
        raise [Odd(), ValueError("lone \\udc80"), SystemExit(Odd())][ATTEMPT]
        """
    light.run("up", "--max-restarts", 2, light.write("odd.py", TOP + script), code=1)
    said = [failure["message"] for failure in light.status()["failures"]]
    assert "Odd: <a Odd whose str() fails>" in said[0] and "ValueError: lone" in said[1] and "exited: <a Odd" in said[2]
