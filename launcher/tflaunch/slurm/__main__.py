"""`python -m tflaunch.slurm RUN_DIR`, the last line of the batch script."""

import math
import signal
import sys
from pathlib import Path

from tflaunch.slurm.allocation import BatchSupervisor
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor import spawn

signal.signal(signal.SIGUSR1, signal.SIG_IGN)
paths = RunPaths(Path(sys.argv[1]))
with spawn.supervisor_lock(paths, math.inf):  # `up` holds it until it has written down the job
    supervisor = BatchSupervisor(paths)
    supervisor.run()
sys.exit(supervisor.summary.state == "failed")
