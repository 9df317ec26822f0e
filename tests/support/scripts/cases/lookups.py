"""Embedding tables, whose gradients are slices."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.common import ROWS, case, data, train, variants
from cases.custom_steps import BareStep, DecoratedStep


class Lookups(layers.Layer):
    """`use(table, ids, steps)` looks things up in one table. `steps` counts along a row."""

    def __init__(self, use):
        super().__init__()
        self.use, self.table = use, layers.Embedding(20, 4)
        self.table.build()

    def call(self, ids):
        return ops.tanh(self.use(self.table, ids, ops.arange(ops.shape(ids)[1])))

    def compute_output_shape(self, shape):
        return (*shape, self.table.output_dim)


def distinct(table, ids, steps):
    found, places = tf.unique(tf.reshape(ids, [-1]))
    return tf.gather(table(found), tf.reshape(places, tf.shape(ids)))


LOOKUPS = {
    "per_row": lambda table, ids, steps: table(ids),
    "shared": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + table(steps),
    "both": lambda table, ids, steps: table(steps[None]) + table(ids) * (1 + table(steps + 3)) - table(ids // 2),
    "relative": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + ops.sum(table(abs(steps[:, None] - steps)), 1),
    "broadcast": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + table(ops.broadcast_to(steps, ops.shape(ids))),
    "equal_rows": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + table(ids[:, :1] * 0),
    "variable": lambda table, ids, steps: ops.take(table.embeddings, ids, 0) + tf.gather(table.embeddings.value, steps),
    "tied": lambda table, ids, steps: ops.one_hot(ids, 20) @ table.embeddings + table(steps),
    "distinct": distinct,
}


def looking_up(*names, cls=keras.Model, width=1):
    ids = keras.Input((None,), dtype="int32")
    found = ops.concatenate([Lookups(LOOKUPS[name])(ids) for name in names], -1)
    return cls(ids, layers.Dense(width)(layers.GlobalAveragePooling1D()(found)))


def sentences(rows=ROWS, length=7):
    return np.random.randint(0, 20, (rows, length), "int32"), data(rows)[1]


def adam(**options):
    return keras.optimizers.Adam(0.01, epsilon=1e-5, **options)


@case
def lookups_of_every_kind():
    """There are as many positions as a worker has rows, and the last batch leaves a worker without any."""
    return train(looking_up(*LOOKUPS), *sentences(65, length=8), optimizer=adam())


@case
def lookups_of_varying_length():
    x, y = sentences()
    rows = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (x[: 1 + x[0] % 7], y))
    optimizer = keras.optimizers.RMSprop(0.003, clipnorm=0.05)
    return train(looking_up("both", "relative"), rows.padded_batch(4), optimizer=optimizer, epochs=2)


@variants(bare=BareStep, decorated=DecoratedStep)
def lookups_in_custom_step(cls):
    return train(looking_up("both", cls=cls), *sentences(), optimizer=adam())


@variants(xla={"jit_compile": True, "steps_per_execution": 2}, eagerly={"run_eagerly": True})
def lookups_compiled(options):
    return train(looking_up("both"), *sentences(), optimizer=adam(global_clipnorm=0.1), compile=options, epochs=2)


class Transformer(keras.Model):
    """It is built by its first step, and the gradient of its attention's key bias is all rounding."""

    def __init__(self):
        super().__init__()
        self.words, self.places = layers.Embedding(20, 4), layers.Embedding(7, 4)
        self.attention, self.out = layers.MultiHeadAttention(2, 2), layers.Dense(1)

    def call(self, ids):
        steps = self.words(ids) + self.places(tf.range(tf.shape(ids)[1]))
        return self.out(ops.mean(steps + self.attention(steps, steps), 1))


@case
def lookups_in_a_transformer():
    return train(Transformer(), *sentences(), optimizer=adam(), validation_data=sentences(9))
