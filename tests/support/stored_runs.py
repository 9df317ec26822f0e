"""The folder of an ended run, made without running anything."""

import sys
import time
from pathlib import Path

from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.store import ownership, runs, supervision
from tflaunch.wire.channel import encode


def make_run(lab, name, *, days=0, **settings):
    paths, then = runs.create(name, "job.py", lab.home / "runs"), time.time() - days * 86400
    hosts = [HostConfig("localhost", sys.executable)]
    config = RunConfig("job.py", [], str(lab.project), hosts, name, token="token", **settings)
    events = supervision.header(config), {"type": "state", "state": "succeeded"}
    paths.journal.write_bytes(b"".join(encode({**event, "time": then}) for event in events))
    paths.config.write_bytes(config.to_json())
    paths.worker_log(0, 0).parent.mkdir()
    paths.worker_log(0, 0).write_text("output\n")
    if config.checkpoint_dir:
        ownership.claim(Path(config.checkpoint_dir), ownership.Owner.here(config.run_id, paths.root), is_new=True)
    return paths
