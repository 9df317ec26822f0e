"""The soak's training script. In each attempt it brings about the fault that `plan.json` names, and logs that it did."""

import glob
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np

RANK, ATTEMPT = int(os.environ["TFLAUNCH_RANK"]), int(os.environ["TFLAUNCH_ATTEMPT"])
PLAN = json.loads(Path("plan.json").read_text())
EPOCHS, STEPS_PER_EPOCH = PLAN["epochs"], 10
FAULT = next((fault for fault in PLAN["faults"][ATTEMPT : ATTEMPT + 1] if fault["rank"] == RANK), None)


def stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def ancestor(levels: int) -> int:
    """1 is the fork server, 2 the agent and 3 the supervisor of this run."""
    pid = os.getpid()
    for _ in range(levels):
        pid = int(stat(pid)[1])
    return pid


def take_port() -> None:
    address = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"][RANK]
    globals()["squatter"] = socket.create_server(("", int(address.rpartition(":")[2])))


def wait_for_ever() -> None:
    time.sleep(10**6)


def kill_ancestor(levels: int) -> None:
    os.kill(ancestor(levels), signal.SIGKILL)


ACTIONS = {
    "raise": lambda: 1 / 0,
    "out of memory": lambda: np.ones(2**46),
    "exit 0": lambda: sys.exit(0),
    "hang": wait_for_ever,
    "never start": wait_for_ever,
    "taken port": take_port,
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kill fork server": lambda: kill_ancestor(1),
    "kill agent": lambda: kill_ancestor(2),
    "kill supervisor": lambda: kill_ancestor(3),
}


def pause_supervisor(*, wait: bool) -> None:
    """The soak lets it go on."""
    supervisor = ancestor(3)
    os.kill(supervisor, signal.SIGSTOP)
    time.sleep(0.5 if wait else 0)
    while wait and stat(supervisor)[0] == "T":
        time.sleep(0.1)


def fire() -> None:
    assert FAULT
    print(f"\nFAULT {json.dumps({'attempt': ATTEMPT, **FAULT})}", flush=True)
    if FAULT.get("pause"):
        pause_supervisor(wait=FAULT["pause"] == "before")
    if FAULT["action"] == "kill agent":
        time.sleep(PLAN["log_delay"])  # a remote log must have come back before its agent dies
    ACTIONS.get(FAULT["action"], wait_for_ever)()  # the soak itself sees to a host's faults


def fire_during_checkpoint() -> None:
    while not glob.glob(os.path.join(os.environ["TFLAUNCH_RUN_DIR"], "checkpoints", ".partial-*")):
        time.sleep(0.0005)
    fire()


def reach(moment: str) -> None:
    if not FAULT or FAULT.get("armed"):
        return
    if moment == FAULT["moment"]:
        FAULT["armed"] = True
        fire()
    elif moment == "step" and FAULT["moment"] in ("mid-step", "checkpoint"):
        FAULT["armed"] = True
        timer = threading.Timer(FAULT["delay"], fire if FAULT["moment"] == "mid-step" else fire_during_checkpoint)
        timer.daemon = True
        timer.start()


class Moments(keras.callbacks.Callback):
    def on_train_begin(self, logs: object = None) -> None:
        reach("restore")

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        global taken
        taken += 1
        if FAULT and taken >= FAULT["after"]:
            reach("step")
        if int(self.model.optimizer.iterations) == EPOCHS * STEPS_PER_EPOCH:
            reach("last step")

    def on_test_batch_end(self, batch: int, logs: object = None) -> None:
        reach("validation")

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        reach("end of epoch")


taken = 0
reach("start")
x = np.random.normal(size=(190, 6)).astype("float32")
y = (x[:, :1] * x[:, 1:2] > 0).astype("float32")
hidden = [keras.layers.Dense(12, use_bias=False), keras.layers.BatchNormalization(), keras.layers.Activation("tanh")]
model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dropout(0.2), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
writers = [keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True), keras.callbacks.CSVLogger("log.csv")]
callbacks = [Moments(), keras.callbacks.ReduceLROnPlateau(patience=3), *writers]
model.fit(x, y, batch_size=16, epochs=EPOCHS, validation_split=0.2, callbacks=callbacks, verbose=0)
if RANK == 0:
    weights = model.get_weights() + keras.models.load_model("best.keras").get_weights()
    result = np.concatenate(
        [array.reshape(-1) for array in [*weights, np.loadtxt("log.csv", delimiter=",", skiprows=1)]]
    )
    print(f"\nRESULT {result.tobytes().hex()}")
