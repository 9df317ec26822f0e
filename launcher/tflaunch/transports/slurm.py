"""An agent on a node of the Slurm allocation that this process is in. The nodes share their files."""

import os
import re
import sys
from dataclasses import replace

from tflaunch.config.run import HostConfig
from tflaunch.errors import UsageError
from tflaunch.transports import slurm_gres
from tflaunch.transports.link import Loss, Route
from tflaunch.transports.slurm_commands import hostnames

# srun would take the job's figures from these for its own, and a step of one task on one node cannot have them.
_OF_THE_JOB = re.compile(
    r"SLURM_(GPUS.*|GRES|NTASKS.*|NPROCS|(CPUS|MEM|TRES)_PER_.*|(CPU|GPU|TRES)_BIND.*|EXACT|EXCLUSIVE|CLUSTERS)"
    r"|SRUN_CPUS_PER_TASK"
)
_COMPLAINT = re.compile(r"(?m)^(?:env: .*|\S.*(?:error|fatal|Error):.*)$")


def in_allocation() -> bool:
    return all(os.environ.get(f"SLURM_JOB_{key}") for key in ("ID", "NODELIST", "CPUS_PER_NODE"))


def nodes(like: HostConfig) -> list[HostConfig]:
    names = hostnames(os.environ["SLURM_JOB_NODELIST"])
    counts = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ["SLURM_JOB_CPUS_PER_NODE"])  # as in 4(x2),8
    cores = [int(count) for count, times in counts for _ in range(int(times or 1))]
    like = replace(like, workers=None, seats=[]) if like.seats else like
    return [replace(like, name=name, cores=count) for name, count in zip(names, cores, strict=True)]


def route(host: HostConfig) -> Route:
    try:
        devices = slurm_gres.step_options(host.name)
    except UsageError as error:  # like an srun that fails, and tried again as one is
        loss = Loss(f"Slurm did not say which GPUs the job holds there ({_in_one_line(str(error).splitlines())})")
        return Route(["false"], lambda *_: loss)
    unset = [word for key in os.environ if _OF_THE_JOB.fullmatch(key) for word in ("-u", key)]
    step = ["--nodes=1", "--ntasks=1", f"--nodelist={host.name}"]
    # All that the job has there. With --cpus-per-task the step gets one CPU if another node has fewer than it names.
    share = ["--whole", "--cpu-bind=none", "--mem=0", *devices]
    plain = ["--overlap", "--mpi=none", "--export=ALL", "--chdir=/", "--quiet", "--job-name=tflaunch"]
    agent = [sys.executable, "-m", "tflaunch.agent"]
    return Route(["env", *unset, "srun", *step, *share, *plain, *agent], _explain, sifts_errors=True)


def _explain(errors: str, code: int | None) -> Loss:
    said = _in_one_line(_COMPLAINT.findall(errors))
    return Loss("its srun ended" + (f" ({said})" if said else f" with status {code}"))


def _in_one_line(lines: list[str]) -> str:
    """The last few, since Slurm's very last one seldom has the cause."""
    return "; ".join(list(dict.fromkeys(line.strip().removeprefix("srun: error: ") for line in lines))[-3:])
