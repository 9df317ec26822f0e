"""Layers, losses and steps that mix the rows of a batch."""

import keras
import tensorflow as tf
from keras import layers, ops

from cases.common import BATCH, ROWS, case, data, net, sgd, tokens, train, variants
from cases.lookups import Transformer, adam, sentences


class Does(layers.Layer):
    """`action(layer, x)` keeps the shape."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def call(self, x):
        return self.action(self, x)

    def compute_output_shape(self, shape):
        return shape


def adding(loss):
    return lambda layer, x: (layer.add_loss(loss(x)), x)[1]


ADDED = {
    "sum": adding(lambda x: 0.002 * ops.sum(x * x)),
    "per_row": adding(lambda x: 0.002 * ops.sum(x * x, axis=1, keepdims=True)),
    "variance": adding(lambda x: 0.3 * ops.mean(ops.var(x, axis=0))),
}
MIXES = {
    "centres": lambda _, x: x - 0.5 * ops.mean(x, 0),
    "rolls": lambda _, x: x + 0.5 * ops.roll(x, 1, 0),
    "attends": lambda _, x: ops.softmax(x @ ops.transpose(x)) @ x,
    "counts": lambda _, x: x * (1 + 0.01 * ops.cast(ops.shape(x)[0], x.dtype)),
}


@variants(sum="sum", per_row="per_row", variance="variance")
def added_loss(name):
    return train(net(layers.Dense(8, "tanh"), Does(ADDED[name])), validation_data=data(9))


@variants(centres="centres", rolls="rolls")
def layer_that(name):
    first = layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.2)
    return train(net(*first, Does(MIXES[name]), layers.Dense(4, "tanh")), *data(65), validation_data=data(9))


@case
def operation_that_mixes_rows():
    inputs = keras.Input((5,))
    hidden = layers.Dense(8, "tanh")(inputs)
    return train(keras.Model(inputs, layers.Dense(1)(hidden - ops.mean(hidden, 0, keepdims=True))))


class Contracts(keras.Model):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.own = layers.Dense(2), layers.Dense(2), layers.Dense(1)

    def call(self, rows):
        return self.own(rows) + 0.01 * ops.tensordot(self.left(rows), self.right(rows), 2)


@case
def model_that_sums_over_rows():
    return train(Contracts())


def pair_loss(labels, codes):
    return tf.reduce_mean((tf.matmul(codes, codes, transpose_b=True) - labels * tf.transpose(labels)) ** 2, axis=1)


class PairLoss(keras.losses.Loss):
    def __call__(self, labels, codes, sample_weight=None):
        return tf.reduce_mean(pair_loss(labels, codes))


@variants(overrides_the_call=PairLoss, has_a_value_for_each_row=lambda: pair_loss)
def pair_loss_that(make):
    return train(net(layers.Dense(4, "tanh")), loss=make(), optimizer=keras.optimizers.SGD(0.01))


class OwnStep(keras.Model):
    """`loss_of(model, batch)` is all that differs between these steps."""

    def __init__(self, inner, loss_of):
        super().__init__()
        self.inner, self.loss_of, self.tracker = inner, loss_of, keras.metrics.Mean(name="mean")

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.loss_of(self.inner, batch) + sum(map(tf.reduce_sum, self.inner.losses))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.5)
        self.optimizer.apply(gradients, self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": loss, "mean": self.tracker.result()}


def contrastive(inner, batch):
    first, second = (inner(batch[0] * scale, training=True) for scale in (1.0, 0.7))
    scores = tf.matmul(first, second, transpose_b=True)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(scores)[0]), scores))


def penalised(inner, batch):
    """It needs the second derivative, and uses a variable inside and outside the call."""
    with tf.GradientTape() as tape:
        tape.watch(batch[0])
        found = inner(batch[0], training=True)
    slopes = tape.gradient(found, batch[0])
    return tf.math.reduce_variance(found - batch[1]) + tf.reduce_mean(slopes**2) + tf.reduce_mean(inner.weights[0] ** 2)


def looking_ahead(inner, batch):
    """It takes the gradient of a gradient of the weights."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((inner(batch[0], training=True) - batch[1]) ** 2)
    return loss + 0.1 * sum(tf.reduce_sum(one**2) for one in tape.gradient(loss, inner.trainable_weights))


STEPS = {"contrastive": contrastive, "penalised": penalised, "looking_ahead": looking_ahead}


@variants(contrastive=contrastive, penalised=penalised, looking_ahead=looking_ahead)
def own_step(loss_of):
    middle = layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Activation("tanh")
    return train(OwnStep(net(*middle, layers.Dropout(0.2), outputs=3), loss_of), *data(65), loss=None)


@variants(xla={"jit_compile": True}, eagerly={"run_eagerly": True})
def contrastive_compiled(options):
    model = OwnStep(net(layers.Dense(8, "tanh"), layers.Dropout(0.2), outputs=3), contrastive)
    return train(model, loss=None, compile=options, epochs=2)


@case
def constant_batch_size():
    def denoise(inner, clean):
        noise = tf.random.normal((BATCH, 5))
        return tf.reduce_mean((inner(clean + noise) - noise) ** 2)

    rows = tf.data.Dataset.from_tensor_slices(data(6 * BATCH)[0]).batch(BATCH, drop_remainder=True)
    return train(OwnStep(net(outputs=5), denoise), rows, loss=None)


@case
def zipped_batches_of_two_sizes():
    def both(inner, batch):
        loose, (x, y) = batch
        return tf.reduce_mean((inner(x) - y) ** 2) + 0.1 * tf.reduce_mean(inner(loose) ** 2)

    slices = tf.data.Dataset.from_tensor_slices
    rows = tf.data.Dataset.zip((slices(data()[0]).batch(13), slices(data(23)).batch(4)))
    return train(OwnStep(net(), both), rows, loss=None)


@case
def lookups_inside_and_outside_a_call():
    def loss_of(inner, batch):
        codes = inner(batch[0]) + tf.reduce_mean(inner.words.embeddings.value[0] * inner.places(tf.range(2)))
        anchors = tf.gather(inner.words.embeddings.value, batch[0][:, 0])
        return tf.math.reduce_variance(codes - batch[1]) + tf.reduce_mean(anchors * codes)

    return train(OwnStep(Transformer(), loss_of), *sentences(), optimizer=adam(), loss=None)


@case
def masks_across_a_gathered_call():
    middle = layers.Embedding(20, 4, mask_zero=True), (mixes := Does(MIXES["centres"])), layers.Dense(4, "tanh")
    mixes.supports_masking = True
    return train(net(*middle, shape=(7,)), *tokens())


@case
def stateful_rnn():
    model = keras.Sequential([keras.Input(batch_shape=(5, 4, 1)), layers.GRU(3, stateful=True), layers.Dense(1)])
    x, y = data(30, (4, 1))
    return train(model, x, y, batch_size=5, shuffle=False, validation_data=(x[:10], y[:10]))


class Remembers(keras.Sequential):
    def train_step(self, batch):
        self.last.assign(0.5 * self.last + tf.reduce_max(batch[0], 0))
        return super().train_step((batch[0] + 0.1 * self.last, batch[1]))


@case
def step_that_sets_a_variable():
    model = Remembers([keras.Input((5,)), layers.Dense(1)])
    model.last = tf.Variable(tf.zeros(5), trainable=False)
    return train(model), model.last.numpy()


class Compiled(keras.Sequential):
    @tf.function(jit_compile=True)
    def train_step(self, batch):
        return super().train_step(batch)


@case
def step_under_its_own_xla():
    return train(Compiled([keras.Input((5,)), layers.Dense(1)]))


DRAWS = {
    "choice": lambda x: tf.cast(tf.random.categorical(x, 1), x.dtype),
    "count": lambda x: tf.random.poisson(tf.shape(x), 2.0),
    "gamma": lambda x: tf.random.gamma(tf.shape(x), 2.0),
    "unknown": lambda x: tf.raw_ops.RandomPoissonV2(shape=tf.shape(x), rate=2.0, dtype=x.dtype, seed=1),
}


@variants(choice="choice", count="count", gamma="gamma", unknown="unknown")
def layer_that_draws(name):
    return train(net(layers.Dense(8, "tanh"), Does(lambda _, x: x + 0.2 * DRAWS[name](tf.stop_gradient(x)))))


@case
def saturated_softmax_across_a_gathered_call():
    """Without the logits, Keras clips the chances, and a wrong row gives no gradient."""
    x = 30 * data()[0]
    model = keras.Sequential([keras.Input((5,)), Does(MIXES["centres"]), layers.Dense(3, "softmax")])
    return train(
        model, x, x[:, :3].argmax(1), loss="sparse_categorical_crossentropy", optimizer=keras.optimizers.SGD(1e-4)
    )


@case
def stateful_draws_of_every_kind():
    def noisy(inner, batch):
        rows = tf.shape(batch[0])[0]
        noise = tf.random.normal((rows, 5)) + tf.random.uniform((rows, 1), seed=3) + tf.random.truncated_normal((5,))
        noise += tf.cast(tf.random.uniform((rows, 5), 0, 3, tf.int32), tf.float32)
        return tf.reduce_mean((inner(batch[0] + 0.1 * noise) - batch[1]) ** 2)

    return train(OwnStep(net(), noisy), *data(ROWS + BATCH), optimizer=sgd(), loss=None)
