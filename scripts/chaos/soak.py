"""A seeded chaos soak: many faults at random moments must change nothing, leak nothing, and be blamed rightly."""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from hosts import Hosts, available

from tflaunch.runs.following import summarize
from tflaunch.store.paths import RunPaths
from tflaunch.store.summary import Summary

Fault = dict[str, Any]

TFLAUNCH = str(Path(sys.executable).with_name("tflaunch"))
FAULTS_PER_RUN = 20
HANG_TIMEOUT = 6  # seconds: far more than a step takes on a busy machine, and less than a pause
RUN_TIMEOUT = 1200
PAUSE = 15.0  # of the supervisor, which is longer than an agent on another host waits
PAUSED_SHARE = 0.05

IN_PYTHON = ["start", "restore", "step", "step", "step", "validation", "end of epoch"]
ANY_TIME = [*IN_PYTHON, "mid-step", "mid-step", "checkpoint", "checkpoint"]
# Each action's weight, the moments at which it can strike, and the kind of failure that must be recorded.
ACTIONS: dict[str, tuple[float, list[str], str | None]] = {
    "raise": (3, IN_PYTHON, "exception"),
    "out of memory": (1, IN_PYTHON, "oom"),
    "exit 0": (1, IN_PYTHON, "exit"),
    "hang": (1, ["step", "validation", "end of epoch"], "hang"),
    "never start": (0.3, ["start"], "startup"),
    "taken port": (0.7, ["start"], "startup"),
    "SIGKILL": (5, ANY_TIME, "killed"),
    "SIGSEGV": (1, ANY_TIME, "killed"),
    "SIGTERM": (2, ANY_TIME, "killed"),
    "SIGSTOP": (1, ANY_TIME, "hang"),
    "kill fork server": (0.5, ANY_TIME, "killed"),
    "kill agent": (0.7, ANY_TIME, "host_lost"),
    "kill supervisor": (0.7, ANY_TIME, None),
}
# With --ssh. The worker that draws one asks for it in its log, and waits.
HOST_ACTIONS = ("crash host", "destroy host", "partition", "kill ssh client")
ACTIONS.update(dict.fromkeys(HOST_ACTIONS, (2, IN_PYTHON, "host_lost")))
ACTIONS["pause supervisor"] = (
    2,
    IN_PYTHON,
    None,
)  # on one machine that ends no attempt, so there it joins other faults
SSH_ACTIONS = (*HOST_ACTIONS, "pause supervisor")
HITS_THE_HOST = ("kill fork server", "kill agent")


def draw_faults(generator: random.Random, count: int, workers: int, ssh: bool) -> list[Fault]:
    faults = []
    actions = [action for action in ACTIONS if action not in (("kill supervisor",) if ssh else SSH_ACTIONS)]
    for action in generator.choices(actions, [ACTIONS[action][0] for action in actions], k=count):
        fault = {"action": action, "moment": generator.choice(ACTIONS[action][1]), "rank": generator.randrange(workers)}
        faults.append({**fault, "after": generator.randint(1, 9), "delay": generator.uniform(0, 0.02)})
    faults[-1].update(action=generator.choice(["SIGKILL", "raise"]), moment="last step")
    for fault in [] if ssh else faults:
        if fault is faults[0] or generator.random() < PAUSED_SHARE:
            fault["pause"] = generator.choice(["before", "during"]) if fault["moment"] in IN_PYTHON else "during"
    return faults


class Soak:
    def __init__(self, folder: Path, workers: int, epochs: int, hosts: Hosts | None) -> None:
        self.folder, self.workers, self.epochs, self.hosts = folder, workers, epochs, hosts
        self.env = {**os.environ, "TFLAUNCH_HOME": str(folder / "home")}
        self.problems: list[str] = []
        self.fired: list[Fault] = []

    def command(self, project: Path, *args: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*(self.hosts.controller if self.hosts else []), TFLAUNCH, *args],
            cwd=project,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=RUN_TIMEOUT,
        )

    def run(self, name: str, faults: list[Fault]) -> str | None:
        """Train to the end, and return the weights and logs."""
        project = self.folder / name
        project.mkdir()
        shutil.copy(Path(__file__).with_name("train.py"), project)
        (project / "plan.json").write_text(
            json.dumps({"epochs": self.epochs, "faults": faults, "log_delay": 0.5 if self.hosts else 0})
        )
        options = f"--name {name} -n {self.workers} --seed 1 --max-restarts 999 --checkpoint-every 2steps"
        options += f" --hang-timeout {HANG_TIMEOUT}s"
        over = threading.Event()
        if self.hosts:
            entries = [*self.hosts.names[:-1], {"host": self.hosts.names[-1], "spare": True}]
            (project / "cluster.yaml").write_text(
                json.dumps(self.hosts.spec(*entries, recovery={"min_workers": self.workers}))
            )
        threading.Thread(target=self.follow, args=(name, over), daemon=True).start()
        try:
            ended = self.command(project, "up", *options.split(), "train.py")
            # A killed supervisor needs the user, and so do three like failures in a row.
            for _ in faults:
                if ended.returncode and re.search("supervisor was killed|failed the same way", ended.stdout):
                    ended = self.command(project, "restart", name)
        except subprocess.TimeoutExpired:
            self.problems.append(f"{name}: hung")
            self.command(project, "down", name, "--now")
            return None
        finally:
            over.set()
        status, logs = (
            json.loads(self.command(project, "status", name, "--json").stdout),
            self.command(project, "logs", name).stdout,
        )
        if status["state"] != "succeeded":
            self.problems.append(f"{name}: {status['state']}: {status['failures'][-1:]}")
        self.check_blame(name, [json.loads(line) for line in re.findall("^FAULT (.*)$", logs, re.MULTILINE)], status)
        self.check_leaks(name, project, Path(status["dir"]))
        return next(reversed(re.findall("^RESULT (.*)$", logs, re.MULTILINE)), None)

    def follow(self, name: str, over: threading.Event) -> None:
        """Bring about each pause and host fault that a log asks for, and mend the host once the run has moved on."""
        run, done = self.folder / "home/runs" / name, set()
        while not over.wait(0.1):
            for log in set(run.glob("logs/attempt-*/rank-*.log")) - done:
                for fault in map(
                    json.loads, re.findall("^FAULT (.*})$", log.read_text(errors="replace"), re.MULTILINE)
                ):
                    done.add(log)
                    if self.hosts and fault["action"] in HOST_ACTIONS:
                        self.strike(self.hosts, run, fault, over)
                    elif fault.get("pause") or fault["action"] == "pause supervisor":
                        self.pause(run, fault)

    def pause(self, run: Path, fault: Fault) -> None:
        if (fault["action"], fault.get("pause")) == ("kill supervisor", "during"):
            return
        supervisor = psutil.Process(summarize(RunPaths(run)).supervisor_pid)
        supervisor.suspend()
        time.sleep(PAUSE)
        supervisor.resume()

    def strike(self, hosts: Hosts, run: Path, fault: Fault, over: threading.Event) -> None:
        def summary() -> Summary:
            return summarize(RunPaths(run))

        action, host = fault["action"], summary().workers[fault["rank"]].host
        if action == "kill ssh client":
            next(
                child for child in psutil.Process(summary().supervisor_pid).children() if host in child.cmdline()
            ).kill()
            return
        {
            "crash host": hosts.crash,
            "destroy host": hosts.destroy,
            "partition": partial(hosts.connect, connected=False),
        }[action](host)
        # A crashed host is back before the wait for it ends. The others stay away until a spare has taken over.
        while action != "crash host" and summary().attempt == fault["attempt"] and not over.wait(0.1):
            pass
        hosts.connect(host, True) if action == "partition" else hosts.start(host)

    def check_blame(self, name: str, fired: list[Fault], status: dict[str, Any]) -> None:
        self.fired += fired
        recorded = {failure["attempt"]: failure for failure in status["failures"]}
        for fault in fired:
            failure, kind = recorded.pop(fault["attempt"], {}), ACTIONS[fault["action"]][2]
            right_rank = kind is None or fault["action"] in HITS_THE_HOST or failure.get("rank") == fault["rank"]
            if failure.get("kind") != kind or not right_rank:
                self.problems.append(f"{name}: {fault} was recorded as {failure or 'nothing'}")
        self.problems += [f"{name}: a failure without a fault: {failure}" for failure in recorded.values()]

    def own_processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TFLAUNCH_HOME") == self.env["TFLAUNCH_HOME"] and process.status() != "zombie":
                    found.append(process)
        return found

    def check_leaks(self, name: str, project: Path, run: Path) -> None:
        """A port or a descriptor can only outlive a run inside a process."""
        for process in psutil.wait_procs(self.own_processes(), timeout=30)[1]:
            with suppress(psutil.Error):
                ports = [connection.laddr.port for connection in process.net_connections()]
                self.problems.append(f"{name}: leaked process {process.cmdline()} with ports {ports}")
                process.kill()
        strays = [
            path
            for path in project.iterdir()
            if path.name not in ("train.py", "plan.json", "best.keras", "log.csv", "cluster.yaml")
        ]
        strays += [*run.rglob(".partial-*"), *run.rglob("*.tmp"), *run.glob(".tflaunch/attempt-*")]
        strays += sorted(run.glob("checkpoints/step-*"))[:-3]
        if hosts := self.hosts:
            deadline = time.monotonic() + 30  # for a host that was cut off
            while (
                left := [stray for host in hosts.names for stray in hosts.strays(host)]
            ) and time.monotonic() < deadline:
                time.sleep(0.1)
            self.problems += [f"{name}: leaked on a host: {command}" for command in left]
        self.problems += [f"{name}: leaked file {path}" for path in strays]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="at least this many are injected")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--ssh", action="store_true", help="run on sshd hosts in network namespaces, with their faults (needs root)"
    )
    args = parser.parse_args()
    if args.ssh and not available():
        parser.error("--ssh needs root, iproute2 and OpenSSH")
    folder = Path(tempfile.mkdtemp(prefix="tflaunch-soak-"))
    with Hosts(folder / "hosts", args.workers + 1, [folder / "home"]) if args.ssh else nullcontext() as hosts:
        # A fault lets a run advance by an epoch at most.
        soak = Soak(folder, args.workers, min(args.faults + 1, FAULTS_PER_RUN), hosts)
        inject(soak, args)
    if soak.problems:
        sys.exit(f"The runs are in {folder}")
    shutil.rmtree(folder)


def inject(soak: Soak, args: argparse.Namespace) -> None:
    generator, began = random.Random(args.seed), time.monotonic()
    expected, number = soak.run("undisturbed", []), 0
    while len(soak.fired) < args.faults and not soak.problems:
        number += 1
        count = min(FAULTS_PER_RUN, args.faults - len(soak.fired))
        if soak.run(f"run-{number}", draw_faults(generator, count, args.workers, args.ssh)) != expected or not expected:
            soak.problems.append(f"run-{number}: the weights or logs differ from the undisturbed run's")
        print(f"run {number}: {len(soak.fired)} faults, {time.monotonic() - began:.0f} s", flush=True)
    for key in ("action", "moment"):
        print(f"by {key}:", dict(Counter(fault[key] for fault in soak.fired).most_common()))
    print("pauses:", sum("pause" in fault or fault["action"] == "pause supervisor" for fault in soak.fired))
    print(*soak.problems, f"{len(soak.fired)} faults, {len(soak.problems)} problems", sep="\n")


if __name__ == "__main__":
    main()
