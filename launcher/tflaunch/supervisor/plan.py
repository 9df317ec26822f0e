"""What `--dry-run` prints."""

from __future__ import annotations

import os
import shlex

from tflaunch import text
from tflaunch.agent import machine
from tflaunch.spec import placement
from tflaunch.spec.config import RunConfig
from tflaunch.store import runs
from tflaunch.supervisor import launches

FIRST_SHOWN_PORT = 20000


def describe(config: RunConfig, env: dict[str, str]) -> str:
    machines = {host.name: machine.inspect({**os.environ, **env}) for host in config.hosts}
    slots = {host.name: placement.slots(host, machines[host.name]) for host in config.hosts}
    seats = launches.seat(config, placement.place(slots, config.workers or sum(slots.values())), machines)
    endpoints = [placement.endpoint("127.0.0.1", FIRST_SHOWN_PORT + seat.rank) for seat in seats]
    name = config.name or next(runs.free_names(config.script, runs.runs_folder()))
    lines = [
        f"{name}: {text.plural(len(seats), 'worker')} in {config.project}",
        "Nothing is started. The ports are examples: free ones are chosen at the start.",
    ]
    for seat in seats:
        device = "no GPU" if seat.share.gpu is None else f"GPU {seat.share.gpu}"
        lines += [
            "",
            f"rank {seat.rank} on {seat.host.name}: {text.plural(seat.share.threads, 'core')}, {device}",
            f"  {shlex.join([seat.host.python, config.script, *config.args])}",
            f"  TF_CONFIG={placement.tf_config(endpoints, seat.rank)}",
            *([] if seat.share.gpu is None else [f"  CUDA_VISIBLE_DEVICES={seat.share.gpu}"]),
            *(f"  {key}=***" for key in env),
        ]
    return text.printable("\n".join(lines) + "\n")
