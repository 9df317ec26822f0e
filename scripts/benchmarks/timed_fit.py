"""A small `model.fit` that notes the time of each attempt's first step, and then trains until it is killed."""

import os
import sys
import time

import keras
import numpy as np


class FirstStep(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        global noted
        if not noted and os.environ.get("TFLAUNCH_RANK", "0") == "0":
            noted = True
            with open(sys.argv[1], "a") as file:
                print(time.time(), file=file)


noted = False
x = np.random.default_rng(0).normal(size=(2048, 34)).astype("float32")
model = keras.Sequential([keras.Input((34,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(x, (x[:, 0] > 0).astype("float32"), epochs=10**6, callbacks=[FirstStep()], verbose=0)
