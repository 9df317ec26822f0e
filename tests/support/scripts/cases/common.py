"""The table of cases, and the data, models and call of fit that they share."""

import itertools
import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CASES, FITS = {}, itertools.count()
ROWS, BATCH = 75, 16  # the last batch has 11 rows, and 4 epochs make 20 steps


def case(function, name=None):
    CASES[name or function.__name__] = function
    return function


def variants(**table):
    return lambda function: [case(lambda v=v: function(v), f"{function.__name__}_{name}") for name, v in table.items()]


def data(rows=ROWS, shape=(5,)):
    x = np.random.normal(size=(rows, *shape)).astype("float32")
    return x, (x.reshape(rows, -1)[:, :1] + 0.3 * np.random.normal(size=(rows, 1))).astype("float32")


def tokens(rows=ROWS):
    x = np.random.randint(1, 20, (rows, 7))
    x[np.arange(7) >= np.random.randint(1, 8, (rows, 1))] = 0
    return x, np.random.normal(size=(rows, 7, 1)).astype("float32")


def net(*middle, shape=(5,), outputs=1):
    return keras.Sequential([keras.Input(shape), *(middle or [layers.Dense(8, "tanh")]), layers.Dense(outputs)])


def sgd(**options):
    return keras.optimizers.SGD(0.05, momentum=0.5, **options)


class KillOnce(keras.callbacks.Callback):
    """Ends rank 1 in the middle of this fit's last epoch but one."""

    def __init__(self, number):
        super().__init__()
        self.marker = f"killed-{number}"

    def on_epoch_begin(self, epoch, logs=None):
        self.due = epoch >= min(3, self.params["epochs"] - 2)

    def on_train_batch_end(self, batch, logs=None):
        if self.due and batch >= 4 and os.environ["TFLAUNCH_RANK"] == "1" and not os.path.exists(self.marker):
            open(self.marker, "w").close()
            os._exit(9)


def train(model, *given, optimizer=None, loss="mse", compile=None, **options):
    if not model.compiled:
        model.compile(optimizer or sgd(), loss, **(compile or {}))
    given = given or data()
    sized = {"batch_size": BATCH} if len(given) > 1 or isinstance(given[0], np.ndarray) else {}
    if os.environ.get("KILL_EACH_FIT"):
        options["callbacks"] = [*options.get("callbacks", []), KillOnce(next(FITS))]
    history = model.fit(*given, **{"epochs": 4, "verbose": 0, **sized, **options})
    if stepper := getattr(model.train_function, "stepper", None):
        print("way", stepper.step.plan.way.value, flush=True)
    return {"weights": model.get_weights(), "history": history.history}


def batches(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(100).batch(BATCH)
