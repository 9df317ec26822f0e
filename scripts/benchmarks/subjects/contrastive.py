"""A model like SimCLR: its own `train_step` takes two views through one encoder, and its loss compares all rows."""

import json
import os

import gate
import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

RANK = json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]
TEMPERATURE = 0.1


def make_encoder(shape: tuple[int, ...], width: int) -> keras.Model:
    stack = [keras.Input(shape)]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, padding=padding, activation="relu") for padding in ("same", "valid")]
        stack.append(layers.MaxPooling2D())
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(512, "relu"), layers.Dense(width)])


def contrastive_loss(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Each row must pick its other view from among all rows of the batch."""
    similarities = ops.normalize(first) @ ops.transpose(ops.normalize(second)) / TEMPERATURE
    rows, entropy = ops.arange(ops.shape(first)[0]), keras.losses.sparse_categorical_crossentropy
    return ops.mean([entropy(rows, one, from_logits=True) for one in (similarities, ops.transpose(similarities))])


class Contrastive(keras.Model):
    def __init__(self, encoder: keras.Model) -> None:
        super().__init__()
        self.encoder, self.mean_loss = encoder, keras.metrics.Mean(name="loss")
        self.built = True

    def train_step(self, views: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = contrastive_loss(*(self.encoder(view, training=True) for view in views))
        weights = self.encoder.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.mean_loss.update_state(loss)
        return {"loss": self.mean_loss.result()}


options = gate.options()
shape, width = gate.MODELS[options.model]
model = Contrastive(make_encoder(shape, width))
model.compile(keras.optimizers.Adam(1e-4))
images = np.random.default_rng(0).random((options.batch * options.steps, *shape), "float32")
turns = gate.Gate(options.gate, RANK)
callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: turns.pass_through(epoch))]
# One endless pass. At the end of each, a plain process on one core can stand idle for seconds as it drops its iterator.
views = tf.data.Dataset.from_tensor_slices((images, images[:, :, ::-1])).batch(options.batch, True).repeat()
model.fit(views, steps_per_epoch=options.steps, epochs=10**6, shuffle=False, callbacks=callbacks, verbose=0)
