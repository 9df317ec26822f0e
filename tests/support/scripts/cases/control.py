"""Callbacks that decide, and scripts with a strategy of their own."""

import contextlib
import os

import keras
import tensorflow as tf
from keras import layers

from cases.common import batches, case, data, net, sgd, train, variants


@case
def decisions():
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.05),
        keras.callbacks.EarlyStopping(patience=3, min_delta=0.05, restore_best_weights=True),
    ]
    return train(net(), epochs=40, validation_data=data(20), callbacks=callbacks)


@variants(
    mwms=lambda: tf.distribute.MultiWorkerMirroredStrategy(),
    experimental=lambda: tf.distribute.experimental.MultiWorkerMirroredStrategy(),
    mirrored=lambda: tf.distribute.MirroredStrategy(),
    current=lambda: tf.distribute.get_strategy(),
)
def strategy(make):
    made = make() if "TF_CONFIG" in os.environ else tf.distribute.get_strategy()
    with made.scope():
        model = net(layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.1))
        model.compile(sgd(clipnorm=0.5), "mse", metrics=[keras.metrics.MeanAbsoluteError()])
        first = train(model, epochs=2)
    x, y = data()
    direct = keras.losses.MeanSquaredError()(y, model(x)).numpy()
    return first, direct, train(model, made.experimental_distribute_dataset(batches(x, y)), epochs=2, steps_per_epoch=2)


@case
def scope_reads_no_batch_ahead():
    """The reference has no scope. With one, stock Keras would use up a shuffle to build the model."""
    with tf.distribute.MirroredStrategy().scope() if "TF_CONFIG" in os.environ else contextlib.nullcontext():
        model = net()
        model.compile(sgd(), "mse")
    return train(model, batches(*data()), epochs=2)
