"""The sweeps as `tflaunch rm` sees them."""

from functools import partial

from tflaunch.runs.removing import Family
from tflaunch.store import leases, runs
from tflaunch.sweep import record


def of_sweeps() -> list[Family]:
    """A sweep's tables of results are not among its own files: they are what the user ran it for."""
    families = []
    for sweep in record.all_sweeps():
        points, lock = list(filter(runs.is_run, map(sweep.run, sweep.points))), sweep.folder / "sweep.lock"
        own = [leases.path_of(lock), lock, sweep.folder / "sweep.json"]
        families.append(Family(sweep.name, points, sweep.created, partial(leases.is_in_use, lock), own, is_sweep=True))
    return families
