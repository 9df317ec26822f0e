"""Models with a train_step of their own."""

import keras
import tensorflow as tf
from keras import layers, ops

from cases.common import case, data, net, train, variants


class GuideStep(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred)
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        for metric in self.metrics:
            metric.update_state(loss) if metric.name == "loss" else metric.update_state(y, y_pred)
        return {metric.name: metric.result() for metric in self.metrics}


class BareStep(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(y - self(x, training=True)))
        gradients = [tf.clip_by_norm(gradient, 0.2) for gradient in tape.gradient(loss, self.trainable_variables)]
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        return {"loss": loss}


class DecoratedStep(GuideStep):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


class DecoratedBareStep(BareStep):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


@case
def decorated_step_run_eagerly():
    inputs = keras.Input((5,))
    return train(DecoratedBareStep(inputs, net()(inputs)), compile={"run_eagerly": True}, epochs=2)


@variants(guide=GuideStep, bare=BareStep, decorated=DecoratedStep, decorated_bare=DecoratedBareStep)
def custom_step(cls):
    inputs = keras.Input((5,))
    model = cls(inputs, net(layers.Dense(8, "tanh"), layers.Dropout(0.3))(inputs))
    return train(model, compile={"metrics": None if issubclass(cls, BareStep) else ["mae"]})


class Autoencoder(keras.Model):
    def __init__(self, draw):
        super().__init__()
        self.encoder, self.decoder, self.draw = net(outputs=4), net(shape=(2,), outputs=5), draw
        self.seeds, self.tracker = keras.random.SeedGenerator(3), keras.metrics.Mean(name="total")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            z = mean + ops.exp(0.5 * log_variance) * self.draw(ops.shape(mean), self.seeds)
            divergence = -0.5 * ops.sum(1 + log_variance - ops.square(mean) - ops.exp(log_variance), axis=1)
            loss = ops.mean(ops.sum(ops.square(x - self.decoder(z)), axis=1)) + ops.mean(divergence)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"total": self.tracker.result()}


@variants(
    keras=lambda shape, seeds: keras.random.normal(shape, seed=seeds),
    tf=lambda shape, _: tf.random.normal(shape, seed=5),
)
def autoencoder(draw):
    return train(Autoencoder(draw), data()[0], optimizer=keras.optimizers.SGD(0.01), loss=None)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = net(shape=(3,), outputs=5), net(layers.Dense(6, "tanh"), layers.Dropout(0.2))
        self.seeds, self.trackers = keras.random.SeedGenerator(7), [keras.metrics.Mean(name=name) for name in "dg"]
        self.judge_optimizer, self.maker_optimizer = keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.01)

    def train_step(self, real):
        rows, loss_of = tf.shape(real)[0], keras.losses.BinaryCrossentropy(from_logits=True)
        both = tf.concat([self.maker(keras.random.normal((rows, 3), seed=self.seeds)), real], 0)
        labels = tf.concat([tf.ones((rows, 1)), tf.zeros((rows, 1))], 0)
        labels += 0.05 * keras.random.uniform(tf.shape(labels), seed=self.seeds)
        with tf.GradientTape() as tape:
            judge_loss = loss_of(labels, self.judge(both, training=True))
        self.judge_optimizer.apply(
            tape.gradient(judge_loss, self.judge.trainable_weights), self.judge.trainable_weights
        )
        with tf.GradientTape() as tape:
            maker_loss = loss_of(
                tf.zeros((rows, 1)), self.judge(self.maker(keras.random.normal((rows, 3), seed=self.seeds)))
            )
        self.maker_optimizer.apply(
            tape.gradient(maker_loss, self.maker.trainable_weights), self.maker.trainable_weights
        )
        for tracker, loss in zip(self.trackers, (judge_loss, maker_loss), strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


@case
def gan():
    return train(Gan(), data()[0], loss=None)
