"""Layers that reshape, gather or route along the batch, in the patterns of public examples."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from cases.common import BATCH, case, net, tokens, train
from cases.patterns_common import CLASSES, PICTURE, adam, descend, labelled, logits_loss, pictures, stack, stream


def tiles(images):
    found = tf.image.extract_patches(images, (1, 2, 2, 1), (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
    return tf.reshape(found, (tf.shape(images)[0], 4, 8))


class FillsIn(keras.Model):
    def __init__(self):
        super().__init__()
        self.project, self.places = stack((None, 8), layers.Dense(4)), stack((4,), layers.Embedding(4, 4))
        self.blank, self.encoder = self.add_weight((1, 8), "random_normal"), stack((None, 4), layers.Dense(4, "tanh"))
        self.decoder = stack((4, 4), layers.Flatten(), layers.Dense(32, "tanh"), layers.Reshape(PICTURE))

    def train_step(self, images):
        def pick(values, indices):
            return tf.gather(values, indices, axis=1, batch_dims=1)

        with tf.GradientTape() as tape:
            pieces, rows = tiles(images), tf.shape(images)[0]
            order = tf.argsort(tf.random.uniform((rows, 4)))
            hidden, shown = order[:, :3], order[:, 3:]
            places = tf.tile(self.places(tf.range(4)[None]), (rows, 1, 1))
            encoded = self.encoder(pick(self.project(pieces) + places, shown))
            blanks = self.project(tf.repeat(tf.repeat(self.blank, 3, axis=0)[None], rows, axis=0)) + pick(
                places, hidden
            )
            wanted, found = pick(pieces, hidden), pick(tiles(self.decoder(tf.concat([encoded, blanks], 1))), hidden)
            loss = self.compiled_loss(wanted, found)
        descend(self.optimizer, tape, loss, self)
        self.compiled_metrics.update_state(wanted, found)
        return {metric.name: metric.result() for metric in self.metrics}


@case
def pattern_masked_autoencoder():
    """As keras-io's vision/masked_image_modeling: a random order of patches in each row, and gathers with batch_dims."""
    return train(FillsIn(), stream(pictures()), compile={"metrics": ["mae"]})


class ShiftedWindows(layers.Layer):
    def build(self, shape):
        self.norm, self.triple, self.drop = layers.LayerNormalization(), layers.Dense(12), layers.Dropout(0.1)
        self.offsets = self.add_weight((7,), "zeros")
        self.distances = tf.Variable(np.arange(4)[:, None] - np.arange(4) + 3, trainable=False)
        self.walls = tf.Variable(np.float32(-100) * (np.random.rand(4, 4, 4) < 0.3 - np.eye(4)), trainable=False)

    def call(self, x, training=False):
        def regroup(values, shape):
            return tf.reshape(tf.transpose(tf.reshape(values, (-1, 2, 2, 2, 2, 4)), (0, 1, 3, 2, 4, 5)), shape)

        windows = regroup(tf.roll(self.norm(x), (-1, -1), (1, 2)), (-1, 4, 4))
        triple = tf.transpose(tf.reshape(self.triple(windows), (-1, 4, 3, 4)), (2, 0, 1, 3))
        scores = tf.matmul(triple[0], triple[1], transpose_b=True) / 2 + tf.gather(self.offsets, self.distances)
        scores = tf.reshape(tf.reshape(scores, (-1, 4, 4, 4)) + self.walls, (-1, 4, 4))
        mixed = self.drop(tf.nn.softmax(scores), training=training) @ triple[2]
        survives = tf.floor(0.8 + tf.random.uniform((tf.shape(x)[0], 1, 1, 1)))
        return x + survives / 0.8 * tf.roll(regroup(mixed, (-1, 4, 4, 4)), (1, 1), (1, 2))


@case
def pattern_swin():
    """As keras-io's vision/swin_transformers: windows folded into the batch, dropout there, and stochastic depth."""
    parts = layers.Dense(4), ShiftedWindows(), layers.GlobalAveragePooling2D()
    model = net(*parts, shape=PICTURE, outputs=CLASSES)
    return train(
        model, *labelled(shape=PICTURE), optimizer=adam(clipvalue=0.1), loss=logits_loss(), validation_split=0.1
    )


class Experts(layers.Layer):
    TOKENS, COUNT, SEATS = BATCH * 7, 3, BATCH * 7 // 3

    def build(self, shape):
        self.router = stack((4,), layers.Dense(self.COUNT))
        self.experts = [stack((4,), layers.Dense(4, "tanh")) for _ in range(self.COUNT)]

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        flat = tf.reshape(x, (self.TOKENS, 4))
        logits = self.router(flat)
        chances = tf.nn.softmax(logits + tf.random.uniform(logits.shape, 0, 0.2) if training else logits)
        gate, choice = tf.math.top_k(chances)
        chosen = tf.one_hot(choice[:, 0], self.COUNT)
        self.add_loss(self.COUNT * tf.reduce_sum(tf.reduce_mean(chosen, 0) * tf.reduce_mean(chances, 0)))
        # A seat beyond the last has no one-hot position, which drops the token.
        seats = tf.one_hot(tf.cast(tf.cumsum(chosen, 0) * chosen, "int32") - 1, self.SEATS)
        queues = tf.unstack(tf.einsum("td,tes->esd", flat, seats))
        answers = tf.stack([expert(queue) for expert, queue in zip(self.experts, queues, strict=True)])
        return x + tf.reshape(gate * tf.einsum("esd,tes->td", answers, seats), tf.shape(x))


@case
def pattern_switch_transformer():
    """As keras-io's nlp/text_classification_with_switch_transformer: all tokens of a fixed batch compete for seats."""
    (x, y), words = tokens(4 * BATCH), layers.Embedding(20, 4, keras.initializers.RandomNormal(stddev=1))
    model = net(words, Experts(), layers.GlobalAveragePooling1D(), layers.Dropout(0.2), shape=(7,))
    return train(model, x, y[:, 0], validation_data=(x[:BATCH], y[:BATCH, 0]))


class SoftTree(keras.Model):
    def __init__(self):
        super().__init__()
        self.columns = np.eye(5, dtype="float32")[np.random.choice(5, 3, replace=False)]
        self.forks, self.leaves = stack((3,), layers.Dense(3, "sigmoid")), self.add_weight((4, CLASSES))

    def call(self, x):
        rows, left = tf.shape(x)[0], self.forks(tf.matmul(x, self.columns, transpose_b=True))[:, :, None]
        turns, reach = layers.concatenate([left, 1 - left], axis=2), tf.ones((rows, 1, 1))
        for level in (slice(0, 1), slice(1, 3)):
            reach = tf.tile(tf.reshape(reach, (rows, -1, 1)), (1, 1, 2)) * turns[:, level]
        return tf.reshape(reach, (rows, 4)) @ tf.nn.softmax(self.leaves)


class SoftForest(keras.Model):
    def __init__(self):
        super().__init__()
        self.trees = [SoftTree() for _ in range(3)]

    def call(self, x):
        return sum((tree(x) for tree in self.trees), tf.zeros((tf.shape(x)[0], CLASSES))) / len(self.trees)


@case
def pattern_decision_forest():
    """As keras-io's structured_data/deep_neural_decision_forests: columns in a dict, tensors made to the batch's size."""
    (x, y), inputs = labelled(), {name: keras.Input((), name=name) for name in "abcde"}
    joined = layers.concatenate([keras.ops.expand_dims(column, -1) for column in inputs.values()])
    model = keras.Model(inputs, SoftForest()(layers.BatchNormalization()(joined)))
    given = stream((dict(zip(inputs, x.T, strict=True)), y, np.random.uniform(0.5, 1.5, len(y)).astype("float32")))
    return train(model, given, optimizer=adam(), loss="sparse_categorical_crossentropy")
