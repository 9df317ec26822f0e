"""What the programs under measurement share: their options, and the gate at which they wait before each epoch."""

from __future__ import annotations

import argparse
import json
import os
import socket
import time

# Input shape and classes. The values are random, since only time is measured.
MODELS = {"mlp": ((34,), 2), "cnn": ((32, 32, 3), 10), "densenet": ((192, 192, 3), 104), "wide": ((2880,), 2)}
MODELS["contrastive"] = (32, 32, 3), 128  # with the width of its projections


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=64, help="in an epoch")
    parser.add_argument("--gate", help="the socket that says when an epoch may begin")
    parser.add_argument("--note", help="a file that gets the time of each attempt's first step, and the pids")
    return parser.parse_args()


class Gate:
    def __init__(self, path: str | None, rank: int) -> None:
        self._path, self._rank, self._began = path, rank, 0.0

    def pass_through(self, epoch: int) -> None:
        if self._path:
            seconds = time.perf_counter() - self._began
            with socket.socket(socket.AF_UNIX) as line:
                line.connect(self._path)
                line.sendall(json.dumps([self._rank, epoch, seconds, os.getpid()]).encode() + b"\n")
                line.recv(1) or os._exit(0)
            self._began = time.perf_counter()


def note_first_step(path: str, rank: int) -> None:
    with open(f"{path}-{rank}", "a") as file:
        print(time.time(), os.getpid(), file=file)
