"""Losses that compare embeddings, often across rows, in the patterns of public examples."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.common import BATCH, case, data, net, tokens, train
from cases.patterns_common import (
    CLASSES,
    adam,
    blurred,
    descend,
    labelled,
    logits_loss,
    normalized,
    stack,
    stream,
    tracked,
)


class Neighbours(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.probe, self.jitter = (
            net(outputs=4),
            stack((4,), layers.Dense(CLASSES)),
            layers.GaussianNoise(0.2),
        )
        self.queue = keras.Variable(ops.normalize(data(40, (4,))[0]), trainable=False)
        self.probe_optimizer, self.matched = adam(), keras.metrics.SparseCategoricalAccuracy(name="matched")

    def nearest(self, z):
        found = ops.take(self.queue, ops.argmax(z @ ops.transpose(self.queue), axis=1), axis=0)
        return z - ops.stop_gradient(z - found)

    def train_step(self, batch):
        unknown, (known, labels) = batch
        x = ops.concatenate([unknown, known])
        rows = ops.shape(x)[0]
        own = ops.concatenate([ops.arange(rows)] * 2)
        with tf.GradientTape() as tape:
            a, b = (ops.normalize(self.encoder(self.jitter(x, training=True))) for _ in "ab")
            scores = ops.concatenate([self.nearest(a) @ ops.transpose(b), self.nearest(b) @ ops.transpose(a)])
            losses = keras.losses.sparse_categorical_crossentropy(own, 2 * scores, from_logits=True)
            self.queue.assign(ops.concatenate([a, self.queue[:-rows]]))
        descend(self.optimizer, tape, losses, self.encoder)
        self.matched.update_state(own, scores)
        with tf.GradientTape() as tape:
            probe_loss = logits_loss()(labels, self.probe(self.encoder(known)))
        descend(self.probe_optimizer, tape, probe_loss, self.probe)
        return {"contrast": losses, "probe": probe_loss, "matched": self.matched.result()}


@case
def pattern_nnclr():
    """As keras-io's vision/nnclr: batches of two sizes joined, a queue fed by the batch, and a loss left as a vector."""
    both = tf.data.Dataset.zip(stream(data(60)[0], 12), stream(labelled(25), 5))
    return train(Neighbours(), both, optimizer=adam(), loss=None)


class Redundancy(keras.losses.Loss):
    def call(self, a, b):
        a, b = ((z - tf.reduce_mean(z, 0)) / tf.math.reduce_std(z, 0) for z in (a, b))
        correlation = tf.transpose(a) @ b / BATCH
        off_diagonal = tf.linalg.set_diag(correlation, tf.zeros(correlation.shape[-1]))
        return tf.reduce_sum((1 - tf.linalg.diag_part(correlation)) ** 2) + 0.2 * tf.reduce_sum(off_diagonal**2)


class Twins(keras.Model):
    def __init__(self, encoder, head=None):
        super().__init__()
        self.encoder, self.head, self.mean = encoder, head, keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.mean]

    def train_step(self, views):
        with tf.GradientTape() as tape:
            loss = self.compare(views)
        descend(self.optimizer, tape, loss, self)
        return tracked(self.mean, loss)


class Decorrelated(Twins):
    def compare(self, views):
        return self.loss(*(self.encoder(view, training=True) for view in views))


@case
def pattern_barlow_twins():
    """As keras-io's vision/barlow_twins: a Loss that standardises over the batch and divides by a fixed size."""
    x, encoder = data()[0], stack((5,), *normalized(6), layers.Dense(3, use_bias=False))
    return train(Decorrelated(encoder), stream((blurred(x), blurred(x)), drop_remainder=True), loss=Redundancy())


class Predicted(Twins):
    def compare(self, views):
        codes = [self.encoder(view) for view in views]
        guesses = [tf.math.l2_normalize(self.head(code), 1) for code in codes]
        goals = [tf.math.l2_normalize(tf.stop_gradient(code), 1) for code in codes[::-1]]
        return -sum(tf.reduce_mean(tf.reduce_sum(a * b, 1)) for a, b in zip(guesses, goals, strict=True)) / 2


@case
def pattern_simsiam():
    """As keras-io's vision/simsiam: two datasets shuffled by one seed, and batch norm called without `training`."""
    source = tf.data.Dataset.from_tensor_slices(data()[0])
    views = [source.shuffle(100, seed=4).map(lambda x: x + tf.random.normal((5,), 0, 0.2)).batch(BATCH) for _ in "ab"]
    model = Predicted(stack((5,), *normalized(4)), net(*normalized(3), shape=(4,), outputs=4))
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.03, 20), momentum=0.6)
    stop = keras.callbacks.EarlyStopping("loss", patience=5, restore_best_weights=True)
    return train(model, tf.data.Dataset.zip(*views), optimizer=optimizer, loss=None, callbacks=[stop])


class PairsByClass(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        centres = data(6)[0]
        self.batches = [blurred(np.stack([centres, centres])) for _ in range(5)]

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


class Anchored(keras.Sequential):
    def train_step(self, batch):
        pairs = batch[0] if isinstance(batch, tuple) else batch
        with tf.GradientTape() as tape:
            scores = 3 * tf.einsum("id,jd->ij", self(pairs[0], training=True), self(pairs[1], training=True))
            loss = self.compiled_loss(tf.range(6), scores)
        descend(self.optimizer, tape, loss, self)
        self.compiled_metrics.update_state(tf.range(6), scores)
        return {metric.name: metric.result() for metric in self.metrics}


@case
def pattern_metric_learning():
    """As keras-io's vision/metric_learning: a batch whose first axis is (anchor, positive), and not its rows."""
    model = Anchored([keras.Input((5,)), layers.Dense(4, "tanh"), layers.UnitNormalization()])
    return train(model, PairsByClass(), loss=logits_loss())


class Triplets(Twins):
    def compare(self, triplet):
        anchor, near, far = map(self.encoder, triplet)
        return tf.nn.softplus(0.5 + tf.reduce_sum((anchor - near) ** 2, -1) - tf.reduce_sum((anchor - far) ** 2, -1))

    def test_step(self, triplet):
        return tracked(self.mean, self.compare(triplet))


@case
def pattern_siamese_triplet():
    """As keras-io's vision/siamese_network: three inputs, and the gradient of a loss with one value a row."""
    seen, unseen = (stream((x, blurred(x), data(len(x))[0])) for x in (data()[0], data(21)[0]))
    model = Triplets(stack((5,), layers.Dense(6, "tanh"), layers.Dense(3, "tanh")))
    return train(model, seen, optimizer=adam(), loss=None, validation_data=unseen)


class TwoTowers(keras.Model):
    def __init__(self):
        super().__init__()
        self.text = stack((7,), layers.Embedding(20, 4), layers.Flatten(), layers.Dense(4, "tanh"))
        self.image = stack((5,), layers.Dense(4, "tanh"), layers.Dropout(0.1), layers.LayerNormalization())
        self.mean, self.train_step = keras.metrics.Mean(name="loss"), self.chosen_step

    @property
    def metrics(self):
        return [self.mean]

    def call(self, batch, training=False):
        return self.text(batch["text"], training=training), self.image(batch["image"], training=training)

    def compute_loss(self, text, image):
        scores, among_texts, among_images = (
            ops.einsum("id,jd->ij", *pair) for pair in [(text, image), [text] * 2, [image] * 2]
        )
        goals = ops.softmax((among_texts + among_images) / 2)
        directions = (goals, scores), (ops.transpose(goals), ops.transpose(scores))
        return sum(keras.losses.categorical_crossentropy(*pair, from_logits=True) for pair in directions) / 2

    def chosen_step(self, batch):
        with tf.GradientTape() as tape:
            losses = self.compute_loss(*self(batch, training=True))
        descend(self.optimizer, tape, losses, self)
        return tracked(self.mean, losses)

    def test_step(self, batch):
        return tracked(self.mean, self.compute_loss(*self(batch)))


@case
def pattern_dual_encoder():
    """As keras-io's vision/nl_image_search: train_step set on the instance, and compute_loss with other arguments."""
    seen, unseen = (stream({"text": tokens(rows)[0], "image": data(rows)[0]}) for rows in (75, 21))
    return train(TwoTowers(), seen, optimizer=keras.optimizers.SGD(0.003), loss=None, validation_data=unseen)
