"""A KerasTuner search. Arguments: the tuner, and faults as WHO:TRIAL:WHEN:WHAT, each of which happens once.

WHEN is `epoch` or `scored`, and WHAT is `kill` or `hold`. GATES names a folder that all hosts see.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import keras
import keras_tuner
import numpy as np

kind, *faults = sys.argv[1:]
gates = Path(os.environ.get("GATES", "."))
who = os.environ.get("KERASTUNER_TUNER_ID") or "rank" + os.environ.get("TFLAUNCH_RANK", "")
keras.utils.set_random_seed(3)
x = np.random.normal(size=(96, 5)).astype("float32")
y = np.sin(x[:, 0]) + x[:, 1]


def meet_faults(trial, when):
    for fault in faults:
        whom, number, moment, what = fault.split(":")
        if whom in ("*", who) and (int(number), moment) == (int(trial.trial_id), when) and not (gates / fault).exists():
            facts = {key: value for key, value in os.environ.items() if key.startswith("KERASTUNER")}
            (gates / f"new-{fault}").write_text(json.dumps({"host": socket.gethostname(), **facts}))
            (gates / f"new-{fault}").rename(gates / fault)
            if what == "kill":
                os.kill(os.getpid(), 9)
            while not (gates / "go").exists():
                time.sleep(0.02)


def build(hp):
    hidden = keras.layers.Dense(4, "tanh", use_bias=hp.Choice("bias", [True, False]))
    model = keras.Sequential([keras.Input((5,)), hidden, keras.layers.Dense(1)])
    rate = hp.Choice("rate", [0.1, 0.03]) if kind == "GridSearch" else hp.Float("rate", 1e-3, 0.1, sampling="log")
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


class Tuner(getattr(keras_tuner, kind)):
    def on_epoch_end(self, trial, model, epoch, logs=None):
        meet_faults(trial, "epoch")

    def on_trial_end(self, trial):
        meet_faults(trial, "scored")
        Path(f"note-{trial.trial_id}.txt").write_text(socket.gethostname())
        with open("trials.log", "a") as log:
            print(trial.trial_id, file=log)
        super().on_trial_end(trial)


size = {"max_epochs": 4, "factor": 2} if kind == "Hyperband" else {"max_trials": 4 if kind == "RandomSearch" else None}
tuner = Tuner(build, "val_loss", seed=5, directory="tuning", project_name="small", overwrite=True, **size)
tuner.search_space_summary()
tuner.search(x[:64], y[:64], epochs=2, validation_data=(x[64:], y[64:]), verbose=0)

trials = [
    {
        "id": trial.trial_id,
        "status": trial.status,
        "values": trial.hyperparameters.values,
        "score": trial.score,
        "of_weights": tuner.load_model(trial).evaluate(x[64:], y[64:], verbose=0),
        "host": Path(f"note-{trial.trial_id}.txt").read_text(),
    }
    for trial in sorted(tuner.oracle.trials.values(), key=lambda trial: trial.trial_id)
]
with open("results.jsonl", "a") as file:
    print(json.dumps(trials), file=file)
