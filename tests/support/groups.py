"""Groups of `tflaunch worker` processes under a hand-written TF_CONFIG."""

import json
import socket
from contextlib import ExitStack

from lab import until

WAITS = """
    import os, time
    rank, attempt = os.environ["TFLAUNCH_RANK"], os.environ["TFLAUNCH_ATTEMPT"]
    print("tflaunch-event of", rank, os.environ["TF_CONFIG"], hash("text"))
    open(f"began-{attempt}-{rank}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


class Group:
    def __init__(self, lab, *args, roles=("worker", "worker")):
        self.lab, self.args, self.roles, self.cluster, self.started = lab, args, roles, {}, 0
        with ExitStack() as stack:
            for role in roles:
                held = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                self.cluster.setdefault(role, []).append(f"localhost:{held.getsockname()[1]}")

    def start(self, rank, *options):
        """Each start is on a new machine: all that they share is the checkpoint folder."""
        role, self.started = self.roles[rank], self.started + 1
        task = {"type": role, "index": self.roles[:rank].count(role)}
        home = self.lab.home / f"machine-{self.started}"
        env = {"TF_CONFIG": json.dumps({"cluster": self.cluster, "task": task}), "TFLAUNCH_HOME": str(home)}
        with open(log := self.lab.project / f"output-{self.started}", "w") as output:
            process = self.lab.start(
                "worker", "--checkpoint-dir", "saved", *options, *self.args, env=env, stdout=output
            )
        process.home, process.output = home, log.read_text
        return process

    def wait_for(self, *names):
        until(lambda: all((self.lab.project / name).exists() for name in names))


def ends(process, code=0):
    assert process.wait(240) == code, process.output()
    return process.output()


def events(process, type):
    marked = (line.partition(" ")[2] for line in process.output().splitlines() if line.startswith("tflaunch-event "))
    return [event for event in map(json.loads, marked) if event["type"] == type]
