"""An agent on a node of the Slurm allocation that this process is in. The nodes share their files."""

import os
import re
import subprocess
import sys
from dataclasses import replace

from tflaunch.config.run import HostConfig
from tflaunch.errors import UsageError
from tflaunch.transports.link import Loss, Route

COMMAND_TIME = 120.0
# srun would take the job's figures from these for its own, and a step on one node cannot have them.
_OF_THE_JOB = re.compile(r"SLURM_(GPUS.*|NTASKS.*|NPROCS|CPUS_PER_.*|TRES_PER_TASK|CPU_BIND.*)|SRUN_CPUS_PER_TASK")


def call(*command: str) -> str:
    """Run one of Slurm's commands. Its refusal is a UsageError with Slurm's own words."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIME
        )
    except FileNotFoundError:
        raise UsageError(f"there is no `{command[0]}` here. Run tflaunch on the cluster's login node.") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"Slurm did not answer `{command[0]}`.") from None
    if done.returncode:
        raise UsageError(done.stderr.strip() or done.stdout.strip() or f"{command[0]} failed.")
    return done.stdout


def in_allocation() -> bool:
    return all(os.environ.get(f"SLURM_JOB_{key}") for key in ("ID", "NODELIST", "CPUS_PER_NODE"))


def nodes(like: HostConfig) -> list[HostConfig]:
    names = call("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    counts = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ["SLURM_JOB_CPUS_PER_NODE"])  # as in 4(x2),8
    cores = [int(count) for count, times in counts for _ in range(int(times or 1))]
    return [replace(like, name=name, cores=count) for name, count in zip(names, cores, strict=True)]


def route(host: HostConfig) -> Route:
    unset = [word for key in os.environ if _OF_THE_JOB.fullmatch(key) for word in ("-u", key)]
    step = ["--nodes=1", "--ntasks=1", f"--nodelist={host.name}", f"--cpus-per-task={host.cores}", "--whole"]
    plain = ["--overlap", "--mpi=none", "--export=ALL", "--chdir=/", "--quiet", "--job-name=tflaunch"]
    return Route(["env", *unset, "srun", *step, *plain, sys.executable, "-m", "tflaunch.agent"], _explain)


def _explain(errors: str, code: int | None) -> Loss:
    said = errors.strip().rpartition("\n")[2]
    return Loss("its srun ended" + (f" ({said})" if said else f" with status {code}"))
