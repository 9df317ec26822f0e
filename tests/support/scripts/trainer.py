"""A small training run with every kind of state. `trainer.py ATTEMPT:RANK:WHERE:ACTION ...` makes things go wrong.

WHERE is a step number, `start`, `validation`, `epoch_end` or `end`. ATTEMPT may be `*`.
"""

import os
import signal
import sys
import time

print("start:", "warm" if "tensorflow" in sys.modules else "cold", "from", os.getppid())

import keras  # noqa: E402
import numpy as np  # noqa: E402

RANK, ATTEMPT = os.environ.get("TFLAUNCH_RANK", "0"), os.environ.get("TFLAUNCH_ATTEMPT", "0")


def stuck_in_python():
    time.sleep(3600)


def hold():
    """Until the test makes the file `go`."""
    open(f"holding-{ATTEMPT}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)


ACTIONS = {
    "raise": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segv": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exit": lambda: sys.exit(0),
    "vanish": lambda: os._exit(0),
    "oom": lambda: np.ones(2**46),
    "hang": stuck_in_python,
    "slow": lambda: time.sleep(12),
    "hold": hold,
}


def reach(where):
    for fault in sys.argv[1:]:
        attempt, rank, place, action = fault.split(":")
        if attempt in (ATTEMPT, "*") and rank in (RANK, "*") and place == str(where):
            ACTIONS[action]()


class Faults(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps, self.noise = 0, []

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        self.noise.append(np.random.rand())
        reach(self.steps)

    def on_test_batch_end(self, batch, logs=None):
        if self.steps > 20:
            reach("validation")

    def on_epoch_end(self, epoch, logs=None):
        if self.steps > 20:
            reach("epoch_end")


reach("start")
keras.utils.set_random_seed(1)
x = np.random.normal(size=(190, 6)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("float32")
model = keras.Sequential(
    [
        keras.Input((6,)),
        keras.layers.Dense(12, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.Activation("tanh"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
faults = Faults()
callbacks = [
    faults,
    keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.7, min_delta=0.01),
    keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True, min_delta=0.005),
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.CSVLogger("log.csv"),
    keras.callbacks.TensorBoard("board"),
]
history = model.fit(x, y, batch_size=16, epochs=8, validation_split=0.2, callbacks=callbacks, verbose=2)
reach("end")
best = keras.models.load_model("best.keras")
results = {f"weight {n}": weight for n, weight in enumerate(model.get_weights() + best.get_weights())}
results.update(history.history, noise=faults.noise, iterations=model.optimizer.iterations.numpy())
results["logged"] = np.loadtxt("log.csv", delimiter=",", skiprows=1)
np.savez(f"result-{RANK}.npz", **results)
print("the script is done")
