"""The agent's end of the fork server, which is the parent of this host's workers."""

import os
import socket
import struct
from pathlib import Path

import tflaunch
from tflaunch import processes
from tflaunch.agent.preparation import HostSetup
from tflaunch.wire.channel import Channel, OnClose, OnMessage, Poller, encode
from tflaunch.wire.messages import ForkRequest, ForkSetup

BOOT = Path(tflaunch.__file__).with_name("boot.py")


def worker_environment(base: dict[str, str], seed: int, raw: bool) -> dict[str, str]:
    """What must be set before the interpreter starts."""
    env = {"MPLBACKEND": "Agg", "PYTHONUNBUFFERED": "1", **base}
    if "matplotlib_inline" in env["MPLBACKEND"]:  # the run was started from Jupyter, whose display a worker lacks
        env["MPLBACKEND"] = "Agg"
    if not raw and not env.get("PYTHONHASHSEED", "").isdigit():
        env["PYTHONHASHSEED"] = str(seed)  # the order of a set of strings
    if not raw:  # or XLA leaves a new shape to TensorFlow's kernels at first, which round and draw differently
        env["TF_XLA_FLAGS"] = f"--tf_xla_enable_lazy_compilation=false {env.get('TF_XLA_FLAGS', '')}".strip()
    # A proxy variable stalls gRPC, even on localhost. The default of a second between connection tries slows a start.
    options = ["grpc.enable_http_proxy=0", "grpc.initial_reconnect_backoff_ms=100", env.get("TF_GRPC_DEFAULT_OPTIONS")]
    env["TF_GRPC_DEFAULT_OPTIONS"] = ",".join(filter(None, options))
    env.pop("TF_GRPC_REUSE_PORT", None)  # with it, a second job could take this one's traffic
    return env


class ForkClient:
    def __init__(
        self, poller: Poller, host: HostSetup, import_env: dict[str, str] | None, hear: OnMessage, on_close: OnClose
    ) -> None:
        config, lock = host.config, host.lock
        assert lock is not None
        processes.adopt_orphans()  # for when the server is killed
        self._socket, theirs = socket.socketpair()
        read_fd, their_fd = os.pipe()
        fds = [theirs.fileno(), their_fd, lock]
        command = [host.python, str(BOOT), "tflaunch.worker.startup.forkserver", *map(str, fds)]
        env = worker_environment(host.env, config["seed"], config["raw"])
        with theirs:
            try:
                self.process = processes.start(command, stdout=2, cwd=host.folder, env=env, pass_fds=fds)
            finally:
                os.close(their_fd)
        self._replies: Channel[ForkRequest] = Channel(poller, read_fd, os.dup(read_fd), hear, on_close)
        self._backlog: list[tuple[ForkRequest, list[int]]] = []
        self.ready = False
        self._send({"type": "prepare", "argv": host.argv, "raw": config["raw"], "import_env": import_env}, [])

    def start(self, request: ForkRequest, fds: list[int]) -> None:
        """Takes over `fds`. Requests wait here while the server imports, as they could fill the socket."""
        self._backlog.append((request, fds))
        if self.ready:
            self.mark_ready()

    def mark_ready(self) -> None:
        self.ready = True
        while self._backlog:
            self._send(*self._backlog.pop(0))

    def cancel(self) -> None:
        while self._backlog:
            for fd in self._backlog.pop()[1]:
                os.close(fd)

    def close(self) -> None:
        self.cancel()
        self._replies.close()
        self._socket.close()
        self.process.kill()
        self.process.wait()
        processes.kill_orphans()

    def _send(self, request: ForkSetup | ForkRequest, fds: list[int]) -> None:
        data = encode(request)
        try:
            socket.send_fds(self._socket, [struct.pack("!I", len(data))], fds)
            self._socket.sendall(data)
        except OSError:
            pass  # the server has died, which its reply pipe reports
        finally:
            for fd in fds:
                os.close(fd)
