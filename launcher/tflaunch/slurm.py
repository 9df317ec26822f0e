"""`python -m tflaunch.slurm RUN_DIR`, the last line of the batch script."""

import math
import os
import signal
import sys
from pathlib import Path

from tflaunch.backends.slurm.allocation import BatchSupervisor
from tflaunch.backends.slurm.jobs import Job
from tflaunch.runs import spawn
from tflaunch.store.paths import RunPaths

signal.signal(signal.SIGUSR1, signal.SIG_IGN)
paths = RunPaths(Path(sys.argv[1]))
with spawn.supervisor_lock(paths, math.inf):  # `up` holds it until it has written down the job
    if not paths.slurm_job.exists() or Job.of(paths).id != os.environ["SLURM_JOB_ID"]:
        sys.exit(f"tflaunch: {paths.root} is not this job's run, which may have been deleted while the job waited")
    supervisor = BatchSupervisor(paths)
    supervisor.run()
sys.exit(supervisor.summary.state == "failed")
