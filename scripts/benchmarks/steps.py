"""Step times: against tf-keras and PyTorch, against one core, over a slow link, and with exact BatchNormalization."""

from __future__ import annotations

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from bench import (
    KERAS,
    PEERS,
    SUBJECTS,
    TFLAUNCH,
    TORCH,
    Bench,
    Contender,
    free_ports,
    on_cores,
    tf_config,
    under_tflaunch,
    warm_up,
)
from figures import Figure, interleave

# The model, its name, the batch size, and the steps that are timed together.
MLP = "mlp", "small MLP, batch 32", 32, 300
CNN = "cnn", "CIFAR-10 CNN, batch 128", 128, 10
DENSENET = "densenet", "DenseNet121 at 192x192, batch 16", 16, 1
CONTRASTIVE = [("contrastive", f"SimCLR-like model, batch {batch}", batch, 1536 // batch) for batch in (128, 512)]
ADDRESSES = "198.18.2.1", "198.18.2.2"

Model = tuple[str, str, int, int]


def _args(model: Model) -> list[object]:
    return [model[0], "--batch", model[2], "--steps", model[3]]


def _milliseconds(
    repeats: int, model: Model, *, rewarm: bool = False, **contenders: Contender
) -> dict[str, list[float]]:
    warm_up(*contenders.values())

    def step(contender: Contender) -> float:
        if rewarm:  # after a long pause, a virtual machine may first have to fetch its memory
            contender.train()
        return 1000 * contender.train() / model[3]

    return interleave(repeats, {name: partial(step, contender) for name, contender in contenders.items()})


def _unconnected(bench: Bench, model: Model, count: int, script: str = KERAS) -> Contender:
    """Plain processes on a core each, which divide the batch and never talk. No launcher can beat them."""
    contender, share = Contender(bench, count), (*model[:2], model[2] // count, model[3])
    for rank in range(count):
        command = *on_cores(rank), sys.executable, script, *_args(share), "--gate", contender.gate
        bench.start(*command, TF_CONFIG=tf_config([], rank))
    return contender


def _tf_keras(bench: Bench, model: Model) -> Contender:
    contender, endpoints = Contender(bench, 2), [f"localhost:{port}" for port in free_ports(2)]
    for rank in range(2):
        command = PEERS / "python", KERAS, *_args(model), "--gate", contender.gate
        bench.start(*command, TF_CONFIG=tf_config(endpoints, rank), TF_USE_LEGACY_KERAS=1)
    return contender


def _torch(bench: Bench, model: Model, prefixes: Sequence[list[str]] = ([], [])) -> Contender:
    contender, (port,) = Contender(bench, 2), free_ports(1)
    address, interface = (ADDRESSES[0], "wire") if prefixes[0] else ("127.0.0.1", "lo")
    group = {"MASTER_ADDR": address, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": interface, "WORLD_SIZE": 2}
    for rank, prefix in enumerate(prefixes):
        command = *prefix, *on_cores(rank), PEERS / "python", TORCH, *_args(model), "--gate", contender.gate
        bench.start(*command, RANK=rank, OMP_NUM_THREADS=1, **group)
    return contender


def local(repeats: int) -> Iterator[Figure]:
    for model, target in ((MLP, 0.33), (CNN, 0.8)):
        with Bench() as bench:
            peers = {"legacy": _tf_keras(bench, model), "torch": _torch(bench, model)}
            peers.update(alone=_unconnected(bench, model, 1), apart=_unconnected(bench, model, 2))
            times = _milliseconds(repeats, model, rewarm=True, ours=under_tflaunch(bench, _args(model)), **peers)
        measure = f"Step time, {model[1]}, 2 workers"
        yield Figure(measure, "tf-keras, launched by hand", "ms", times["ours"], times["legacy"], at_most=target)
        yield Figure(measure, "PyTorch DDP", "ms", times["ours"], times["torch"])
        yield from _throughput(model, times, 1.8 if model is CNN else None)


def _throughput(model: Model, times: dict[str, list[float]], floor: float | None) -> Iterator[Figure]:
    ours, one, two = ([1000 * model[2] / time for time in times[name]] for name in ("ours", "alone", "apart"))
    measure = f"Throughput, {model[1]}, 2 workers on one core each"
    yield Figure(measure, "One process on one core", "rows/s", ours, one, at_least=floor)
    yield Figure(measure, "Two unconnected processes with half the batch each", "rows/s", ours, two)


def contrastive(repeats: int) -> Iterator[Figure]:
    """Its loss compares all rows, so only the calls of its encoder can be cut."""
    script = str(SUBJECTS / "contrastive.py")
    for model in CONTRASTIVE:
        with Bench() as bench:
            peers = {"alone": _unconnected(bench, model, 1, script), "apart": _unconnected(bench, model, 2, script)}
            ours = under_tflaunch(bench, _args(model), script=script)
            times = _milliseconds(repeats, model, rewarm=True, ours=ours, **peers)
        yield from _throughput(model, times, 1.6)


def _slow_link(bench: Bench) -> list[list[str]]:
    """Two network namespaces, joined at 1 Gbit/s. Returns the prefixes that run a command in each."""
    names = [f"tfl{secrets.token_hex(3)}{rank}" for rank in range(2)]
    commands = [f"ip link add name wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        subprocess.run(["ip", "netns", "add", name], check=True)
        bench.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands += [f"ip -n {name} address add {address}/24 dev wire"]
        commands += [f"ip -n {name} link set dev {device} up" for device in ("lo", "wire")]
        commands += [f"tc -n {name} qdisc add dev wire root tbf rate 1gbit burst 256kb latency 50ms"]
    for command in commands:
        subprocess.run(command.split(), check=True)
    return [["nsenter", f"--net=/run/netns/{name}"] for name in names]


def link(repeats: int) -> Iterator[Figure]:
    if os.geteuid() or not shutil.which("tc"):
        print("link: left out, since it needs root and iproute2", file=sys.stderr)
        return
    for model in (MLP, CNN):
        with Bench() as bench:
            prefixes, ours = _slow_link(bench), Contender(bench, 2)
            for rank, prefix in enumerate(prefixes):
                command = *prefix, *on_cores(rank), TFLAUNCH, "worker", KERAS, *_args(model), "--gate", ours.gate
                bench.start(*command, TF_CONFIG=tf_config([f"{address}:2222" for address in ADDRESSES], rank))
            peers = {"torch": _torch(bench, model, prefixes), "near": under_tflaunch(bench, _args(model))}
            times = _milliseconds(repeats, model, ours=ours, **peers)
        measure = f"Step time, {model[1]}, over 1 Gbit/s"
        yield Figure(measure, "PyTorch DDP on that link", "ms", times["ours"], times["torch"])
        yield Figure(measure, "The same on loopback", "ms", times["ours"], times["near"])


def batchnorm(repeats: int) -> Iterator[Figure]:
    with Bench() as bench:
        # The check runs on three steps of a whole training, and cannot run without the sync.
        exact = under_tflaunch(bench, _args(DENSENET), "--no-gradient-check")
        off = under_tflaunch(bench, _args(DENSENET), "--no-gradient-check", "--local-batchnorm")
        times = _milliseconds(repeats, DENSENET, exact=exact, off=off)
    yield Figure(f"Step time, {DENSENET[1]}", "`--local-batchnorm`", "ms", times["exact"], times["off"], at_most=1.25)
