"""What a failure costs: from SIGKILL of a worker to the first new step, against `python script.py` to its first step.

The two are measured in turn, in one sitting, each with the machine to itself.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("timed_fit.py"))
TFLAUNCH = str(Path(sys.executable).with_name("tflaunch"))
TRAINING_TIME = 3.0  # before the kill, so that there are checkpoints and a position to regain


def first_step(notes: Path, attempt: int) -> float:
    deadline = time.monotonic() + 120
    while len(times := notes.read_text().split() if notes.exists() else []) <= attempt:
        if time.monotonic() > deadline:
            sys.exit("the script took no step")
        time.sleep(0.05)
    return float(times[attempt])


def cold_start(notes: Path) -> float:
    began = time.time()
    with subprocess.Popen([sys.executable, SCRIPT, notes], stderr=subprocess.DEVNULL) as process:
        try:
            return first_step(notes, 0) - began
        finally:
            process.kill()


def launch_and_recovery(notes: Path, rank: int) -> tuple[float, float]:
    def tflaunch(*args: str) -> bytes:
        return subprocess.check_output(
            [TFLAUNCH, *args], cwd=notes.parent, env={**os.environ, "TFLAUNCH_HOME": str(notes.parent)}
        )

    began = time.time()
    tflaunch("up", "--detach", "--workers", "2", SCRIPT, str(notes))
    try:
        launch = first_step(notes, 0) - began
        pid = json.loads(tflaunch("status", "--json"))["workers"][rank]["pid"]
        time.sleep(TRAINING_TIME)
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        return launch, first_step(notes, 1) - killed
    finally:
        tflaunch("down")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(parser.parse_args().repeats):
            cold = cold_start(Path(folder, f"cold-{number}"))
            launch, recovery = launch_and_recovery(Path(folder, f"warm-{number}"), number % 2)
            rows.append(
                {
                    "cold_s": cold,
                    "launch_s": launch,
                    "recovery_s": recovery,
                    "launch/cold": launch / cold,
                    "recovery/cold": recovery / cold,
                }
            )
    for key in rows[0]:
        values = [row[key] for row in rows]
        print(f"{key:<14} median {statistics.median(values):.2f}  range {min(values):.2f} to {max(values):.2f}")


if __name__ == "__main__":
    main()
