"""Asking remote hosts to remove old runs."""

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tflaunch.config.run import HostConfig, Remote, RunConfig
from tflaunch.runs import settings
from tflaunch.store import runs, stored
from tflaunch.transports import ssh
from tflaunch.transports.link import Link, Loss
from tflaunch.wire.channel import Poller
from tflaunch.wire.messages import CleanOrder, CleanReply, HostFault

TIMEOUT = 600.0


def clean_runs(name: str | None, cluster: Path | None, *, everything: bool) -> dict[str, CleanReply | Loss]:
    """Remove one run from its hosts, or all runs from the spec's. Live runs are spared."""
    live = [stored.config(paths).run_id for paths in runs.all_runs() if runs.is_supervised(paths)]
    if name:
        config = stored.config(runs.find(name))
        return clean(config.hosts, config.remote, only=config.run_id, spare=live, everything=everything)
    spec = settings.find_spec(cluster)
    hosts = [settings.remote_host(entry, spec) for entry in spec.hosts]
    return clean(hosts, settings.remote_settings(spec), spare=live, everything=everything)


def remove_own_files(configs: Sequence[RunConfig]) -> dict[str, CleanReply | Loss]:
    """For runs on the same hosts. What their scripts wrote there stays, since not all of it comes back."""
    hosts, remote = configs[0].hosts, configs[0].remote
    order = CleanOrder(type="clean", workdir=remote.workdir, only=None, spare=(), everything=False)
    return _ask(hosts, remote, {**order, "own_files_of": {one.run_id: one.checkpoint_dir for one in configs}})


def clean(
    hosts: Sequence[HostConfig],
    remote: Remote,
    *,
    only: str | None = None,
    spare: Sequence[str] = (),
    everything: bool = False,
) -> dict[str, CleanReply | Loss]:
    """What each remote host removed, or why it could not be asked."""
    order = CleanOrder(type="clean", workdir=remote.workdir, only=only, spare=spare, everything=everything)
    return _ask(hosts, remote, order)


def _ask(hosts: Sequence[HostConfig], remote: Remote, order: CleanOrder) -> dict[str, CleanReply | Loss]:
    poller, links = Poller(), {}
    results: dict[str, CleanReply | Loss] = {}

    def hear(name: str, message: CleanReply | HostFault) -> None:
        results.setdefault(name, message if message["type"] == "cleaned" else Loss(message["reason"]))

    with tempfile.TemporaryDirectory() as logs:
        for number, host in enumerate(host for host in hosts if not host.is_local):
            name, log = host.name, Path(logs, str(number))
            links[name] = Link(
                poller, ssh.route(host, remote), log, partial(hear, name), partial(results.setdefault, name)
            )
            links[name].send(order)
        deadline = time.monotonic() + TIMEOUT
        while len(results) < len(links) and time.monotonic() < deadline:
            poller.poll(1)
        for link in links.values():
            link.close()
        for link in links.values():
            link.wait(time.monotonic() + 2)
    return {name: results.get(name, Loss("it does not answer")) for name in links}
