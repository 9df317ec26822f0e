"""What the tests' short scripts start from."""

import os

import keras
import numpy as np

RANK, ATTEMPT = int(os.environ.get("TFLAUNCH_RANK", 0)), int(os.environ.get("TFLAUNCH_ATTEMPT", 0))
X = np.random.default_rng(0).normal(size=(45, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]


def net(*middle, loss="mse"):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, "tanh"), *middle, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), loss)
    return model


def save(*values):
    np.savez(f"result-{os.environ.get('TFLAUNCH_RANK', 'alone')}.npz", *keras.tree.flatten(values))


class KillAt(keras.callbacks.Callback):
    """Ends rank 1 at the given step of each attempt, counted over all calls of fit.

    The chief first finishes a checkpoint that it is writing, so that the disk's speed does not decide which one stands.
    """

    steps = 0

    def __init__(self, *plan):
        super().__init__()
        self.plan = plan

    def on_train_batch_begin(self, batch, logs=None):
        if "TFLAUNCH_RANK" in os.environ and self.plan[ATTEMPT : ATTEMPT + 1] == (self.steps + 1,):
            from tflaunch.worker.checkpoint.saver import saver

            saver().wait()

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if RANK == 1 and self.plan[ATTEMPT : ATTEMPT + 1] == (self.steps,):
            os._exit(9)
