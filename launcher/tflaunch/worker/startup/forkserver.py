"""One per host: imports TensorFlow once, then forks a worker for each request and reports how it ends."""

import ctypes
import json
import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

from tflaunch import processes
from tflaunch.wire import targets
from tflaunch.wire.channel import encode
from tflaunch.wire.messages import ForkReply, ForkRequest, ForkSetup, OfWorker
from tflaunch.worker.startup import bootstrap, warm
from tflaunch.worker.startup.warm import Preload

_PR_SET_PDEATHSIG = 1
_CAUGHT = (signal.SIGCHLD, signal.SIGTERM)  # the workers would die with the server, before their checkpoint


def main() -> None:
    requests_fd, replies_fd, lock_fd = map(int, sys.argv[1:4])
    with socket.socket(fileno=requests_fd) as requests, open(replies_fd, "wb", buffering=0) as replies:
        setup, _ = _receive(requests)
        if not setup:
            return
        preload = None if setup["raw"] else warm.preload(setup["argv"][0], setup["import_env"])
        try:
            forked = _serve(requests, replies.fileno())
        except BrokenPipeError:
            return
    if forked:
        os.close(lock_fd)
        _become_worker(*forked, setup, preload)


def _receive(requests: socket.socket) -> tuple[Any, list[int]]:
    """A request and its descriptors. None once the agent has gone."""
    with suppress(ConnectionError):
        header, fds, _, _ = socket.recv_fds(requests, 4, 2)
        if header:
            return json.loads(requests.recv(struct.unpack("!I", header)[0], socket.MSG_WAITALL)), fds
    return None, []


def _reply(replies: int, message: ForkReply) -> None:
    os.write(replies, encode(message))


def _serve(requests: socket.socket, replies: int) -> tuple[ForkRequest, list[int], int] | None:
    """Returns in each new worker, with its request. The server itself returns None, once the agent has gone."""
    children: dict[int, OfWorker] = {}
    server = os.getpid()
    processes.adopt_orphans()
    wake, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in _CAUGHT:
        signal.signal(number, lambda *_: None)
    try:
        _reply(replies, {"type": "ready"})
        while True:
            readable, _, _ = select.select([requests.fileno(), wake], [], [])
            if wake in readable:
                os.read(wake, 4096)
                _reap(children, replies)
            if requests.fileno() in readable:
                request, fds = _receive(requests)
                if not request:
                    return None
                if not (pid := os.fork()):
                    children.clear()
                    return request, fds, server
                for fd in fds:
                    os.close(fd)
                children[pid] = {"attempt": request["attempt"], "rank": request["rank"]}
                _reply(replies, {"type": "started", "pid": pid, **children[pid]})
    finally:
        for number in _CAUGHT:
            signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.close(wake)
        os.close(wakeup)
        for pid in children:
            processes.send(-pid)
            processes.send(pid)
            os.waitpid(pid, 0)
        if os.getpid() == server:
            processes.kill_orphans()


def _reap(children: dict[int, OfWorker], replies: int) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if worker := children.pop(ended[0], None):
                processes.send(-ended[0])  # what it left behind
                if not children:  # until then, an orphan may be serving a worker that still runs
                    processes.kill_orphans()
                _reply(replies, {"type": "exited", "code": os.waitstatus_to_exitcode(ended[1]), **worker})


def _become_worker(
    request: ForkRequest, fds: list[int], server: int, setup: ForkSetup, preload: Preload | None
) -> None:
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server:
        os._exit(1)
    if request["cpus"] and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(0, request["cpus"])
    os.dup2(fds[0], 1)
    os.dup2(fds[0], 2)
    os.close(fds[0])
    os.environ.update({**request["defaults"], **os.environ, **request["env"]})
    if setup["raw"]:
        target, *args = setup["argv"]
        os.execv(sys.executable, [sys.executable, *["--"] * targets.is_file(target), *targets.words(target), *args])
    if not preload or not preload.suits(setup["argv"][0]):
        bootstrap.start_cold(fds[1], setup["argv"], dict(os.environ), os.getcwd())
    bootstrap.start(fds[1], setup["argv"], preload)
