"""Real Slurm with two nodes, in a network namespace of its own. Needs root."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from lab import until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=n01 NodeHostname={host} NodeAddr=127.0.0.11 Port=17001 CPUs=2
NodeName=n02 NodeHostname={host} NodeAddr=127.0.0.12 Port=17002 CPUs=2
PartitionName=main Nodes=n[01-02] Default=YES PriorityTier=1
PartitionName=gentle Nodes=n[01-02] PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=n[01-02] PriorityTier=2
PartitionName=closed Nodes=n[01-02] State=DOWN
"""


def available():
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter")
    return os.geteuid() == 0 and all(map(shutil.which, programs))


class Slurm:
    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for the sockets in it
        self._namespace, self._daemons = f"tfl{secrets.token_hex(3)}s", []
        self.prefix = ["nsenter", f"--net=/run/netns/{self._namespace}"]
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self):
        folder = self.folder
        subprocess.run(["ip", "netns", "add", self._namespace], check=True)
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "198.18.1.1/32", "dev", "lo")  # without one, no name resolves
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=os.uname().nodename.partition(".")[0]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self._daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        self._daemon("slurmctld", "-D")
        for node in ("n01", "n02"):
            self._daemon("slurmd", "-D", "-N", node)
        until(self.is_idle, 60)

    def _daemon(self, *command):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._daemons.append(subprocess.Popen([*self.prefix, *command], env={**os.environ, **self.env}, **quiet))

    def run(self, *command, check=True):
        env = {**os.environ, **self.env}
        done = subprocess.run([*self.prefix, *map(str, command)], env=env, capture_output=True, text=True, cwd="/")
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--partition=main", "--format=%D %t", check=False).split() == [
            "2",
            "idle",
        ]

    def clear(self):
        self.run("scancel", "--user=root")
        until(self.is_idle, 60)

    def __exit__(self, *_):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()
        for pid in subprocess.run(["ip", "netns", "pids", self._namespace], capture_output=True).stdout.split():
            with suppress(psutil.Error):
                psutil.Process(int(pid)).kill()
        subprocess.run(["ip", "netns", "delete", self._namespace])
        shutil.rmtree(self.folder)
