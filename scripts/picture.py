"""Draws docs/live-view.svg: the live view of a real run, in which one worker has been killed."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from tflaunch.runs.following import wait
from tflaunch.store import runs
from tflaunch.ui.live import display_lines

ROOT = Path(__file__).parents[1]
# Rich's own template loads a font from the web.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace; font-size: {char_height}px; }}
.{unique_id}-title {{ font: bold 18px sans-serif; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""

with tempfile.TemporaryDirectory() as home:
    os.environ["TFLAUNCH_HOME"] = home
    command = [sys.executable, "-m", "tflaunch"]
    subprocess.run([*command, "up", "--detach", "--workers", "2", "workloads/ionosphere.py"], cwd=ROOT, check=True)
    paths = runs.find(None)
    os.kill(wait(paths, lambda summary: summary.step > 250).workers[1].pid, signal.SIGKILL)
    summary = wait(paths, lambda summary: summary.step > 600)
    latest = [line for line in paths.worker_log(summary.attempt, 0).read_text().splitlines() if "loss" in line][-1]
    console = Console(record=True, width=80, file=io.StringIO(), force_terminal=True)
    console.print(*display_lines(summary, latest, 80, 24, time.time()), sep="\n")
    subprocess.run([*command, "down"], check=True)
(ROOT / "docs/live-view.svg").write_text(console.export_svg(title="tflaunch up", code_format=TEMPLATE))
