"""`exported.py train CASE...` fits a model of each kind. `exported.py load CASE...` checks the files of their export."""

import os
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
WORDS = tf.constant([f"w{row % 5} x{row % 3} y{row}" for row in range(16)])


class Scale(layers.Layer):
    def __init__(self, factor=2.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return x * self.gain * self.factor

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


class Net(keras.Model):
    """Keras's own config would lack the arguments that it was given, and have others that it does not take."""

    def __init__(self, sizes, activation="relu"):
        super().__init__()
        self.blocks, self.last = [*(layers.Dense(size, activation) for size in sizes), Scale()], layers.Dense(1)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.last(x)


class Wired(keras.Model):
    def __init__(self, activation="relu"):
        given = keras.Input((4,))
        super().__init__(given, layers.Dense(1)(layers.Dense(3, activation)(given)))


class Opaque(keras.Model):
    def __init__(self, thing=None):
        super().__init__()
        self.last = layers.Dense(1)

    def call(self, x):
        return self.last(x)


class Raise(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.layers[-2].factor = 2.0 + epoch


def stack(*middle, **input):
    return keras.Sequential([keras.Input(**input or {"shape": (4,)}), *middle, layers.Dense(1)])


def plain():
    normal = layers.Normalization()
    normal.adapt(X)
    frozen = layers.Dense(5, trainable=False)
    return stack(normal, frozen, layers.BatchNormalization(), layers.Dropout(0.2), layers.Lambda(lambda x: x * 2)), X


def subclassed():
    return Net((3, 2), activation="tanh"), X


def wired():
    return Wired("tanh"), X


def text():
    is_recent = keras.version().split(".")[1] >= "16"  # 3.12 cannot load its own file of a tf_idf layer
    words = layers.TextVectorization(output_mode="tf_idf" if is_recent else "count")
    words.adapt(WORDS)
    return stack(words, shape=(), dtype="string"), WORDS


def opaque():
    return Opaque(object()), X


def lora():
    model = stack(layers.Dense(5))
    model.layers[0].enable_lora(2)
    return model, X


def bfloat():
    return stack(layers.Dense(5, dtype="bfloat16")), X


def changed():
    return stack(layers.Dense(5), Scale()), X


def recurrent():
    shared, given = layers.Dense(4), keras.Input((4,))
    sequence = layers.Reshape((2, 2))(shared(shared(given)))
    return keras.Model(given, stack(layers.Bidirectional(layers.GRU(2)), shape=(2, 2))(sequence)), X


def train(case):
    model, x = globals()[case]()
    model.compile(keras.optimizers.Adam(0.05, use_ema=case == "recurrent"), "mse", metrics=["mae"])
    model.fit(x, Y, batch_size=8, epochs=2, verbose=0, callbacks=[Raise()] * (case == "changed"))
    model.save_weights(f"{case}-own.weights.h5")
    np.save(f"{case}.npy", np.asarray(model(x), "float32"))


def load(case):
    (model, x), wanted = globals()[case](), np.load(f"{case}.npy")
    if case != "changed":  # a file of weights has no settings
        model(x)
        model.load_weights(f"{case}.weights.h5")
        np.testing.assert_allclose(np.asarray(model(x), "float32"), wanted, atol=1e-5)
    if os.path.exists(f"{case}.keras"):
        loaded = keras.saving.load_model(f"{case}.keras", {"Net": Net, "Scale": Scale, "Wired": Wired}, safe_mode=False)
        np.testing.assert_allclose(np.asarray(loaded(x), "float32"), wanted, atol=1e-5)
        assert int(loaded.optimizer.iterations) == 4 and loaded.loss == "mse"
        print("loaded", case)


for name in sys.argv[2:]:
    globals()[sys.argv[1]](name)
