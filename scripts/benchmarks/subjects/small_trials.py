"""A small model: one trial with `--rate`, or else a KerasTuner search of eight."""

import argparse

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--folder", default="tuning")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

generator = np.random.default_rng(0)
x, y = generator.random((20_000, 784), "float32"), generator.integers(0, 10, 20_000)


def build(rate: float) -> keras.Model:
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    return model


if options.rate:
    model = build(options.rate)
    model.fit(x, y, epochs=options.epochs, verbose=0)
    model.save("model.keras")
else:
    import keras_tuner

    tuner = keras_tuner.RandomSearch(
        lambda hp: build(hp.Float("rate", 1e-4, 1e-2, sampling="log")), "loss", 8, seed=1, directory=options.folder
    )
    tuner.search(x, y, epochs=options.epochs, verbose=0)
