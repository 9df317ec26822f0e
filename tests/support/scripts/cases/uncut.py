"""Steps that cannot be cut by rows, which every worker runs whole."""

import keras
import tensorflow as tf
from keras import layers, ops

from cases.common import case, data, net, train
from cases.custom_steps import GuideStep
from cases.losses import Worst


class SumsInValidation(keras.Sequential):
    def test_step(self, batch):
        errors = self(batch[0]) - batch[1]
        return {"sse": tf.reduce_sum(errors**2), "rows": tf.shape(errors)[0]}


@case
def uncut_test_step():
    model = SumsInValidation([keras.Input((5,)), layers.Dense(1)])
    slow_down = keras.callbacks.ReduceLROnPlateau("val_sse", patience=1, mode="min", min_delta=0.5)
    return train(model, validation_data=data(9), callbacks=[slow_down], epochs=6)


class CentresInValidation(layers.Layer):
    def call(self, x, training=False):
        return x if training else x - ops.mean(x, 0)


@case
def uncut_validation_of_a_layer():
    return train(net(layers.Dense(4, "tanh"), CentresInValidation()), validation_data=data(27))


class LogsTheWorst(GuideStep):
    def train_step(self, data):
        return {**super().train_step(data), "worst": tf.reduce_max(tf.abs(self(data[0]) - data[1]))}


@case
def uncut_for_its_logs():
    inputs = keras.Input((5,))
    middle = layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)
    return train(LogsTheWorst(inputs, net(*middle)(inputs)), compile={"metrics": ["mae", Worst()]})
