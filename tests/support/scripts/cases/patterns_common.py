"""Data, models and one update that the cases in the patterns of public examples share."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from cases.common import BATCH, ROWS, data

PICTURE, CLASSES = (4, 4, 2), 3


def pictures(rows=ROWS):
    return data(rows, PICTURE)[0]


def labelled(rows=ROWS, shape=(5,)):
    x = data(rows, shape)[0]
    return x, x.reshape(rows, -1)[:, :CLASSES].argmax(1)


def one_hot(labels):
    return np.eye(CLASSES, dtype="float32")[labels]


def blurred(x):
    return x + np.random.normal(0, 0.3, x.shape).astype("float32")


def stream(arrays, size=BATCH, **options):
    return tf.data.Dataset.from_tensor_slices(arrays).shuffle(100).batch(size, **options)


def stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


def conv(filters, activation="tanh", **options):
    return layers.Conv2D(filters, 3, padding="same", activation=activation, **options)


def normalized(units):
    return layers.Dense(units, use_bias=False), layers.BatchNormalization(), layers.Activation("tanh")


def adam(rate=0.003, **options):
    return keras.optimizers.Adam(rate, epsilon=1e-3, **options)


def descend(optimizer, tape, loss, *models):
    variables = [variable for model in models for variable in model.trainable_variables]
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def follow(followers, leaders, share=0.2):
    for follower, leader in zip(followers, leaders, strict=True):
        follower.assign((1 - share) * follower + share * leader)


def tracked(tracker, value):
    tracker.update_state(value)
    return {tracker.name: tracker.result()}


def logits_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)
