"""Reductions, weights, masks, penalties and metrics."""

import keras
import numpy as np
from keras import layers, ops

from cases.common import ROWS, case, data, net, sgd, tokens, train, variants


@variants(sum="sum", mean="mean", weighted="mean_with_sample_weight", none=None)
def reduction(name):
    loss = keras.losses.MeanSquaredError(reduction=name)
    return train(net(), optimizer=keras.optimizers.SGD(0.005), loss=loss, sample_weight=np.random.rand(ROWS))


@case
def class_weights():
    x, y = data()
    metrics = [keras.metrics.AUC(), keras.metrics.Precision(), "accuracy", keras.metrics.F1Score(threshold=0.5)]
    model = keras.Sequential([net(), layers.Activation("sigmoid")])
    model.compile(sgd(), "binary_crossentropy", metrics=metrics, weighted_metrics=["mse"])
    return train(model, x, (y > 0).astype("float32"), class_weight={0: 0.3, 1: 2.0})


@variants(mean="sum_over_batch_size", weighted="mean_with_sample_weight")
def masked(name):
    model = net(layers.Embedding(20, 4, mask_zero=True), layers.Dense(4, "tanh"), shape=(7,))
    return train(model, *tokens(), loss=keras.losses.MeanSquaredError(reduction=name), compile={"metrics": ["mae"]})


@case
def regularizers():
    return train(
        net(layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer=keras.regularizers.L2(0.01)))
    )


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


@case
def added_loss():
    return train(net(layers.Dense(8, "tanh"), Penalty()))


def root_mean_square(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_weight(initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.worst.value * 1


@case
def batch_level_loss_and_metrics():
    return train(
        net(), loss=root_mean_square, compile={"metrics": [root_mean_square, Worst()]}, validation_data=data(9)
    )


@case
def masked_mean_by_hand():
    def loss(y_true, y_pred):
        present = ops.cast(y_true > 0, "float32")
        return ops.sum(present * ops.square(y_true - y_pred)) / ops.sum(present)

    return train(net(layers.Embedding(20, 4), shape=(7,)), *tokens(), loss=loss)
