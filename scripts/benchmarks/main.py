"""Measure tflaunch against its peers. Prints a table, and then JSON. It needs Linux, and two idle cores."""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import sys
from importlib.metadata import version

import failures
import growth
import reading
import real_jobs
import steps
import trials
from figures import table

PARTS = {
    "steps": steps.local,
    "contrastive": steps.contrastive,
    "decoding": real_jobs.decoding,
    "unequal": real_jobs.unequal,
    "scoring": steps.scoring,
    "link": steps.link,
    "gradients": steps.gradients,
    "batchnorm": steps.batchnorm,
    "restart": failures.restart,
    "large-restart": failures.large_restart,
    "memory": failures.memory,
    "checkpoints": failures.checkpoints,
    "useful": failures.useful,
    "reading": reading.images,
    "status": growth.status,
    "growth": growth.tenfold,
    "sweep": trials.sweep,
    "tune": trials.tune,
    "many-points": trials.many_points,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Among {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    if options.repeats < 1 or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("it needs at least one repeat, and two cores")
    os.sched_setaffinity(0, cores[:2])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    figures = []
    for part in options.parts or PARTS:
        for figure in PARTS[part](options.repeats):
            print(*figure.as_row(), sep=" | ", file=sys.stderr, flush=True)
            figures.append(figure)
    system = {"machine": platform.machine(), "python": platform.python_version()}
    system.update({package: version(package) for package in ("tensorflow", "keras")})
    print(table(figures), json.dumps({**system, "figures": [figure.as_json() for figure in figures]}), sep="\n\n")


if __name__ == "__main__":
    main()
