"""Supervised steps with a twist, in the patterns of public examples."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from cases.common import BATCH, case, data, net, train
from cases.patterns_common import (
    CLASSES,
    PICTURE,
    blurred,
    conv,
    descend,
    labelled,
    logits_loss,
    normalized,
    one_hot,
    stream,
    tracked,
)


class Wrapper(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


class Pupil(Wrapper):
    def train_step(self, batch):
        x, y = batch
        advice = tf.nn.softmax(self.teacher(x, training=False) / 2)
        with tf.GradientTape() as tape:
            logits = self.inner(x, training=True)
            hard, soft = logits_loss()(y, logits), keras.losses.KLDivergence()(advice, tf.nn.softmax(logits / 2))
            loss = 0.3 * hard + 0.7 * soft
        descend(self.optimizer, tape, loss, self.inner)
        self.hits.update_state(y, logits)
        return {"hits": self.hits.result(), "hard": hard, "soft": soft}


@case
def pattern_distillation():
    """As keras-io's vision/knowledge_distillation: a fitted teacher, trainable but never updated, inside the model."""
    model, given = Pupil(net(layers.Dense(3, "tanh"), outputs=CLASSES)), labelled()
    teacher = net(*normalized(8), outputs=CLASSES)
    first = train(teacher, *given, loss=logits_loss(), epochs=2)
    model.teacher, model.hits = teacher, keras.metrics.SparseCategoricalAccuracy()
    return {"teacher": first, "pupil": train(model, *given, loss=None, epochs=2)}


class Sharpness(Wrapper):
    def slopes(self, x, y):
        with tf.GradientTape() as tape:
            y_pred = self.inner(x)
            loss = self.compiled_loss(y, y_pred)
        return tape.gradient(loss, self.trainable_variables), y_pred

    def train_step(self, batch):
        uphill, _ = self.slopes(*batch)
        length = tf.norm(tf.stack([tf.norm(slope) for slope in uphill]))
        detour = [
            (variable, 0.05 * slope / length) for variable, slope in zip(self.trainable_variables, uphill, strict=True)
        ]
        for variable, offset in detour:
            variable.assign_add(offset)
        slopes, y_pred = self.slopes(*batch)
        for variable, offset in detour:
            variable.assign_sub(offset)
        self.optimizer.apply_gradients(zip(slopes, self.trainable_variables, strict=True))
        self.compiled_metrics.update_state(batch[1], y_pred)
        return {metric.name: metric.result() for metric in self.metrics}


@case
def pattern_sharpness_aware():
    """As public Keras versions of sharpness-aware minimisation: weights moved by one gradient before the next is taken."""
    return train(Sharpness(net()), compile={"metrics": ["mae"]})


class CentredSGD(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        if len(gradient.shape) > 1:
            gradient -= tf.reduce_mean(gradient, list(range(len(gradient.shape) - 1)), keepdims=True)
        super().update_step(gradient, variable, learning_rate)


@case
def pattern_gradient_centralization():
    """As keras-io's vision/gradient_centralization: the model is compiled again, with an optimizer that centres gradients."""
    model, given = net(conv(3), layers.Dropout(0.2), layers.Flatten(), shape=PICTURE), stream(data(shape=PICTURE))
    first = train(model, given, optimizer=keras.optimizers.SGD(0.02), epochs=2)
    model.compile(CentredSGD(0.02), "mse")
    return {"plain": first, "centred": train(model, given, epochs=2)}


def mix(first, second):
    rows = tf.shape(first[0])[0]
    a, b = tf.random.gamma([rows], 0.5), tf.random.gamma([rows], 0.5)
    share = tf.reshape(a / (a + b), (rows, 1))
    return tuple(share * one + (1 - share) * other for one, other in zip(first, second, strict=True))


@case
def pattern_mixup():
    """As keras-io's vision/mixup: two shuffles of the same data, blended by gamma draws in the dataset."""
    given = data()
    return train(net(), tf.data.Dataset.zip(stream(given), stream(given)).map(mix))


class MixesItsBatch(keras.Sequential):
    def train_step(self, batch):
        partners = tf.random.shuffle(tf.range(tf.shape(batch[0])[0]))
        return super().train_step(mix(batch, [tf.gather(part, partners) for part in batch]))


@case
def pattern_mixup_in_the_step():
    """As keras-io's vision/mixup, but moved into the step, where each row's partner is another row of the batch."""
    return train(MixesItsBatch([keras.Input((5,)), layers.Dense(8, "tanh"), layers.Dense(1)]))


class Adapter(Wrapper):
    def __init__(self):
        super().__init__(net(*normalized(6), outputs=CLASSES))
        self.steps, self.mean = tf.Variable(0, dtype="int64"), keras.metrics.Mean(name="total")

    def train_step(self, batch):
        (weak, strong, labels), (far_weak, far_strong) = batch
        near, rows, far_rows = tf.concat([weak, strong], 0), tf.shape(weak)[0], tf.shape(far_weak)[0]
        loss_of = keras.losses.CategoricalCrossentropy(from_logits=True)
        each_loss_of = keras.losses.CategoricalCrossentropy(from_logits=True, reduction="none")
        with tf.GradientTape() as tape:
            joint = self.inner(tf.concat([near, far_weak, far_strong], 0), training=True)
            share, far = tf.random.uniform((2 * rows, CLASSES)), joint[2 * rows :]
            logits = share * joint[: 2 * rows] + (1 - share) * self.inner(near, training=False)
            beliefs, guesses = tf.nn.softmax(logits[:rows]), tf.nn.softmax(far[:far_rows])
            guesses = tf.stop_gradient(guesses * tf.reduce_mean(beliefs, 0) / tf.reduce_mean(guesses, 0))
            sure = tf.reduce_max(guesses, -1) >= 0.9 * tf.reduce_mean(tf.reduce_max(beliefs, -1))
            far_loss = tf.reduce_mean(each_loss_of(guesses, far[far_rows:]) * tf.cast(sure, "float32"), 0)
            ramp = tf.cast(self.steps.assign_add(1), "float32") / 20
            loss = loss_of(labels, logits[:rows]) + loss_of(labels, logits[rows:]) + ramp * far_loss
        descend(self.optimizer, tape, loss, self.inner)
        return tracked(self.mean, loss)


@case
def pattern_adamatch():
    """As keras-io's vision/adamatch: four batches joined and sliced apart, and a threshold from a mean over the batch."""
    (x, y), far, model = labelled(38), data(114)[0] + 0.5, Adapter()
    both = tf.data.Dataset.zip(stream((x, blurred(x), one_hot(y)), 8), stream((far, blurred(far)), 24))
    return {**train(model, both, loss=None), "steps": model.steps.numpy()}


class OwnMetrics(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.hits = keras.metrics.SparseCategoricalAccuracy(name="hits")

    @property
    def metrics(self):
        return [self.hits]

    def report(self, y, chances):
        self.hits.update_state(y, chances)
        return {"hits": self.hits.result()}

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            chances = self.inner(batch[0], training=True)
            loss = keras.losses.SparseCategoricalCrossentropy()(batch[1], chances)
        descend(self.optimizer, tape, loss, self)
        return self.report(batch[1], chances)

    def test_step(self, batch):
        return self.report(batch[1], self.inner(batch[0], training=False))


@case
def pattern_trainer():
    """As keras-io's keras_recipes/trainer_pattern: float64 data, no loss in the logs, a model built in the first step."""
    (x, y), inner = labelled(), [layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.Dense(CLASSES, "softmax")]
    return train(OwnMetrics(keras.Sequential(inner)), x.astype("float64"), y, loss=None, validation_data=labelled(21))


@case
def pattern_stateful_lstm():
    """As keras-io's guide working_with_rnns: each row's state outlives the batch, until a callback clears it."""
    memory = layers.LSTM(4, stateful=True)
    model = keras.Sequential([keras.Input((3, 2), batch_size=BATCH), memory, layers.Dense(1)])
    clear = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: memory.reset_states())
    results = train(model, *data(4 * BATCH, (3, 2)), shuffle=False, callbacks=[clear])
    return {**results, "states": [state.numpy() for state in memory.states]}


@case
def pattern_grad_cam():
    """As keras-io's vision/grad_cam, after a fit: a gradient with respect to activations, which no optimizer gets."""
    (x, y), inputs = labelled(shape=PICTURE), keras.Input(PICTURE)
    maps = conv(3)(inputs)
    model = keras.Model(inputs, layers.Dense(CLASSES)(layers.Flatten()(maps)))
    results = train(model, x, y, loss=logits_loss())
    with tf.GradientTape() as tape:
        seen, logits = keras.Model(inputs, [maps, model.output])(x[:1])
        best = logits[:, tf.argmax(logits[0])]
    importance = tf.reduce_mean(tape.gradient(best, seen), (0, 1, 2))
    return {**results, "heat": np.squeeze(seen[0] @ importance[:, None])}
