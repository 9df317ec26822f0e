"""Adversarial training through fit, in the patterns of public examples."""

import os

import keras
import tensorflow as tf
from keras import layers, ops

from cases.common import BATCH, case, net, train
from cases.patterns_common import (
    CLASSES,
    PICTURE,
    adam,
    conv,
    descend,
    follow,
    labelled,
    normalized,
    one_hot,
    pictures,
    stack,
    stream,
    tracked,
)

CODE = 3


def painter(inputs=CODE):
    grid = layers.Reshape((2, 2, 2))
    return stack((inputs,), *normalized(8), grid, layers.Conv2DTranspose(2, 2, strides=2, activation="tanh"))


def critic(*middle, channels=2):
    return net(*(middle or [conv(3, strides=2)]), layers.Flatten(), shape=(4, 4, channels))


class Duel(keras.Model):
    def __init__(self, maker, judge):
        super().__init__()
        self.maker, self.judge = maker, judge
        self.maker_optimizer, self.judge_optimizer = adam(beta_1=0.5), adam(beta_1=0.5)


class PenalisedSlope(Duel):
    def slope_penalty(self, real, fake, rows):
        between = fake + tf.random.uniform([rows, 1, 1, 1]) * (real - fake)
        with tf.GradientTape() as inner:
            inner.watch(between)
            scores = self.judge(between, training=True)
        slopes = tf.sqrt(tf.reduce_sum(inner.gradient(scores, between) ** 2, [1, 2, 3]))
        return tf.reduce_mean(tf.square(slopes - 1))

    def score(self, images):
        return tf.reduce_mean(self.judge(images, training=True))

    def train_step(self, real):
        rows = tf.shape(real)[0]
        for _ in range(2):
            with tf.GradientTape() as tape:
                fake = self.maker(tf.random.normal((rows, CODE)), training=True)
                judge_loss = self.score(fake) - self.score(real) + 2 * self.slope_penalty(real, fake, rows)
            descend(self.judge_optimizer, tape, judge_loss, self.judge)
        with tf.GradientTape() as tape:
            maker_loss = -self.score(self.maker(tf.random.normal((rows, CODE)), training=True))
        descend(self.maker_optimizer, tape, maker_loss, self.maker)
        return {"judge": judge_loss, "maker": maker_loss}


@case
def pattern_wgan_gp():
    """As keras-io's generative/wgan_gp: a gradient inside the loss, and two updates of the critic in a step."""
    # A last bias would cancel out of this loss, and leave Adam only rounding to follow.
    judge = stack(PICTURE, conv(3, strides=2), layers.Dropout(0.2), layers.Flatten(), layers.Dense(1, use_bias=False))
    # On a busy machine, stock Keras ends up to 3e-4 apart from itself unless Grappler leaves this step alone.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": "TFLAUNCH_RANK" not in os.environ})
    result = train(PenalisedSlope(painter(), judge), pictures(), loss=None)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    return result


class Conditioned(Duel):
    def __init__(self):
        super().__init__(painter(CODE + CLASSES), critic(channels=2 + CLASSES))
        self.judge_mean, self.maker_mean = keras.metrics.Mean(name="judge"), keras.metrics.Mean(name="maker")

    @property
    def metrics(self):
        return [self.judge_mean, self.maker_mean]

    def train_step(self, batch):
        real, kinds = batch
        rows, loss_of = tf.shape(real)[0], keras.losses.BinaryCrossentropy(from_logits=True)
        planes = tf.reshape(tf.repeat(kinds[:, :, None, None], [16]), (-1, 4, 4, CLASSES))

        def forged():
            return tf.concat([self.maker(tf.concat([tf.random.normal((rows, CODE)), kinds], 1)), planes], -1)

        both = tf.concat([forged(), tf.concat([real, planes], -1)], 0)
        with tf.GradientTape() as tape:
            judge_loss = loss_of(tf.concat([tf.ones((rows, 1)), tf.zeros((rows, 1))], 0), self.judge(both))
        descend(self.judge_optimizer, tape, judge_loss, self.judge)
        with tf.GradientTape() as tape:
            maker_loss = loss_of(tf.zeros((rows, 1)), self.judge(forged()))
        descend(self.maker_optimizer, tape, maker_loss, self.maker)
        return tracked(self.judge_mean, judge_loss) | tracked(self.maker_mean, maker_loss)


@case
def pattern_conditional_gan():
    """As keras-io's generative/conditional_gan: labels flattened over the batch and folded back into planes."""
    x, y = labelled(shape=PICTURE)
    return train(Conditioned(), stream((x, one_hot(y))), loss=None)


class RoundTrip(keras.Model):
    def __init__(self):
        super().__init__()
        self.makers = [stack(PICTURE, conv(2, use_bias=False), layers.GroupNormalization(-1), conv(2)) for _ in "ab"]
        self.judges = [stack(PICTURE, conv(3, strides=2), conv(1, None)) for _ in "ab"]
        self.updaters = [keras.optimizers.SGD(0.02) for _ in range(4)]

    def train_step(self, domains):
        squared, losses = keras.losses.MeanSquaredError(), {}
        with tf.GradientTape(persistent=True) as tape:
            fakes = [maker(other, training=True) for maker, other in zip(self.makers, domains[::-1], strict=True)]
            for side, (real, maker, judge) in enumerate(zip(domains, self.makers, self.judges, strict=True)):
                on_real, on_fake = judge(real, training=True), judge(fakes[side], training=True)
                back, same = maker(fakes[1 - side], training=True), maker(real, training=True)
                fooled = squared(ops.ones_like(on_fake), on_fake)
                losses[f"maker_{side}"] = fooled + 0.5 * squared(real, back) + 0.25 * squared(real, same)
                caught = squared(ops.zeros_like(on_fake), on_fake)
                losses[f"judge_{side}"] = (caught + squared(ops.ones_like(on_real), on_real)) / 2
        groups = [model.trainable_variables for pair in zip(self.makers, self.judges, strict=True) for model in pair]
        slopes = [tape.gradient(loss, group) for loss, group in zip(losses.values(), groups, strict=True)]
        for updater, slope, group in zip(self.updaters, slopes, groups, strict=True):
            updater.apply_gradients(zip(slope, group, strict=True))
        return losses


@case
def pattern_cyclegan():
    """As keras-io's generative/cyclegan: zipped datasets, and four optimizers on one persistent tape."""
    return train(RoundTrip(), tf.data.Dataset.zip(stream(pictures()), stream(pictures() + 0.5)), loss=None)


class KernelDistance(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="distance")
        self.mean = keras.metrics.Mean()

    def update_state(self, real, fake):
        real, fake = (tf.tanh(tf.reshape(images, (-1, 32))) for images in (real, fake))
        others = 1 - tf.eye(tf.shape(real)[0])
        within = sum((1 + side @ tf.transpose(side) / 32) ** 3 for side in (real, fake))
        across = tf.reduce_mean((1 + real @ tf.transpose(fake) / 32) ** 3)
        self.mean.update_state(tf.reduce_sum(within * others) / tf.reduce_sum(others) - 2 * across)

    def result(self):
        return self.mean.result()

    def reset_state(self):
        self.mean.reset_state()


class SteeredAugmentation(Duel):
    def __init__(self):
        middle = conv(3, None, strides=2, use_bias=False), layers.BatchNormalization(scale=False)
        super().__init__(painter(), critic(*middle, layers.Activation("tanh"), layers.Dropout(0.2)))
        self.slow_maker, self.chance = keras.models.clone_model(self.maker), tf.Variable(0.4)
        self.distort = stack(PICTURE, layers.RandomFlip("horizontal"), layers.RandomRotation(0.1))
        self.chances, self.distance = keras.metrics.Mean(name="chance"), KernelDistance()

    def judged(self, images):
        chosen = tf.random.uniform((BATCH, 1, 1, 1)) < self.chance
        return self.judge(tf.where(chosen, self.distort(images, training=True), images), training=True)

    def train_step(self, real):
        def loss_of(labels, logits):
            return tf.reduce_mean(keras.losses.binary_crossentropy(labels, logits, from_logits=True))

        yes, no = tf.ones((BATCH, 1)), tf.zeros((BATCH, 1))
        with tf.GradientTape(persistent=True) as tape:
            on_real = self.judged(real)
            on_fake = self.judged(self.maker(tf.random.normal((BATCH, CODE)), training=True))
            maker_loss = loss_of(yes, on_fake)
            judge_loss = loss_of(tf.concat([yes, no], 0), tf.concat([on_real, on_fake], 0))
        descend(self.maker_optimizer, tape, maker_loss, self.maker)
        descend(self.judge_optimizer, tape, judge_loss, self.judge)
        self.chance.assign(tf.clip_by_value(self.chance + 0.1 * tf.reduce_mean(tf.sign(on_real)), 0, 1))
        follow(self.slow_maker.weights, self.maker.weights)
        return {"maker": maker_loss, "judge": judge_loss, **tracked(self.chances, self.chance)}

    def test_step(self, real):
        self.distance.update_state(real, self.slow_maker(tf.random.normal((BATCH, CODE)), training=False))
        return {"distance": self.distance.result()}


@case
def pattern_gan_ada():
    """As keras-io's generative/gan_ada: a fixed batch size, a variable steered by the batch, a metric over pairs."""
    model, (seen, unseen) = SteeredAugmentation(), (stream(pictures(rows), drop_remainder=True) for rows in (75, 32))
    return {**train(model, seen, loss=None, validation_data=unseen), "chance": model.chance.numpy()}
