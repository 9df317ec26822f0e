"""`python -m tflaunch.supervisor RUN_DIR [--fresh]`, started by `supervisor.spawn` with the run's lock held."""

import sys
from pathlib import Path

from tflaunch.store.paths import RunPaths
from tflaunch.supervisor.loop import Supervisor

Supervisor(RunPaths(Path(sys.argv[1])), fresh="--fresh" in sys.argv[2:]).run()
