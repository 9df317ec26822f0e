"""The stack that the agent takes of a worker."""

import os
import subprocess
import sys

from tflaunch.agent.workers import WorkerProcess

ROUNDS = 30
FREEZING = f"""
import faulthandler, os, signal, sys, threading

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

faulthandler.register(signal.SIGUSR2, open(sys.argv[1], "a"))
for _ in range(40):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
for _ in range({ROUNDS}):
    freeze()
    print(flush=True)
    input()
"""


def test_a_frozen_worker_shows_where_it_froze_before_it_runs_on(tmp_path):
    stack, pipes = tmp_path / "stack", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", FREEZING, stack], **pipes) as process:
        worker = WorkerProcess(0, 0, 0, tmp_path, stack, pid=process.pid)
        try:
            for _ in range(ROUNDS):
                os.waitpid(process.pid, os.WUNTRACED)
                stack.write_text("")
                worker.ask_for_stack()
                process.stdout.readline()
                assert worker.read_stack().endswith(" in freeze")
                process.stdin.write(b"\n")
        finally:
            process.kill()
