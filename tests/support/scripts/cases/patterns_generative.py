"""Generative models without an adversary, in the patterns of public examples."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.common import BATCH, ROWS, case, data, net, train
from cases.patterns_common import PICTURE, adam, conv, descend, follow, logits_loss, pictures, stack, stream, tracked


class Codebook(layers.Layer):
    def build(self, shape):
        self.codes = self.add_weight((shape[-1], 4), "random_normal")

    def call(self, x):
        flat = tf.reshape(x, (-1, x.shape[-1]))
        nearest = tf.argmin(tf.reduce_sum(self.codes**2, 0) - 2 * tf.matmul(flat, self.codes), 1)
        snapped = tf.reshape(tf.matmul(tf.one_hot(nearest, 4), self.codes, transpose_b=True), tf.shape(x))
        self.add_loss(tf.reduce_mean(tf.square(snapped - tf.stop_gradient(x))))
        self.add_loss(0.3 * tf.reduce_mean(tf.square(x - tf.stop_gradient(snapped))))
        return x - tf.stop_gradient(x - snapped)


class Quantized(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = stack(PICTURE, conv(3, strides=2), Codebook(), layers.Conv2DTranspose(2, 2, strides=2))
        self.total, self.added = keras.metrics.Mean(name="total"), keras.metrics.Mean(name="added")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.inner(x) - x)) + sum(self.inner.losses)
        descend(self.optimizer, tape, loss, self.inner)
        return tracked(self.total, loss) | tracked(self.added, sum(self.inner.losses))


@case
def pattern_vq_vae():
    """As keras-io's generative/vq_vae: pixels flattened into the batch, and added losses summed by hand."""
    return train(Quantized(), pictures(), loss=None)


class LooksBack(layers.Layer):
    def build(self, shape):
        self.inner = conv(4)
        self.inner.build(shape)
        self.earlier = (np.arange(9) < 4).reshape(3, 3, 1, 1).astype("float32")

    def call(self, x):
        self.inner.kernel.assign(self.inner.kernel * self.earlier)
        return self.inner(x)


@case
def pattern_pixelcnn():
    """As the prior in keras-io's generative/vq_vae: a layer that assigns to its own kernel in each call."""
    codes, inputs = np.random.randint(0, 3, (ROWS, 4, 4)), keras.Input((4, 4), dtype="int32")
    model = keras.Model(inputs, layers.Conv2D(3, 1)(LooksBack()(ops.one_hot(inputs, 3))))
    return train(model, codes, codes, loss=logits_loss(), validation_split=0.1)


class Flow(keras.Model):
    def __init__(self):
        super().__init__()
        hidden = (layers.Dense(6, "tanh", kernel_regularizer="l2") for _ in range(2))
        self.couplings = [net(layer, shape=(2,), outputs=4) for layer in hidden]

    def call(self, x, training=False):
        volume, order = 0, 1 if training else -1
        for kept, coupling in list(zip(np.eye(2, dtype="float32"), self.couplings, strict=True))[::order]:
            stretch, shift = (half * (1 - kept) for half in ops.split(ops.tanh(coupling(x * kept)), 2, axis=1))
            x = (x - shift) * ops.exp(-stretch) if training else x * ops.exp(stretch) + shift
            volume -= order * ops.sum(stretch, axis=1)
        return x, volume

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        z, volume = y_pred
        return ops.mean(0.5 * ops.sum(z * z, axis=-1) - volume) + ops.sum(ops.stack(self.losses))


@case
def pattern_real_nvp():
    """As keras-io's generative/real_nvp: no targets, and a compute_loss that adds the regularizers itself."""
    return train(
        Flow(), tf.constant(data(90, (2,))[0]), optimizer=adam(), loss=None, batch_size=BATCH, validation_split=0.2
    )


class PixelAttention(layers.Layer):
    def call(self, x):
        rows, height, width = tf.shape(x)[0], tf.shape(x)[1], tf.shape(x)[2]
        scores = tf.nn.softmax(tf.reshape(tf.einsum("nijc,nklc->nijkl", x, x) / 4, (rows, height, width, -1)))
        return x + tf.einsum("nijkl,nklc->nijc", tf.reshape(scores, (rows, height, width, height, width)), x)


def denoiser():
    image, time = keras.Input(PICTURE), keras.Input((), dtype="int64")
    clock = layers.Dense(4, "tanh")(ops.sin(ops.cast(time, "float32")[:, None] * np.float32([[0.1, 0.5]])))
    hidden = layers.GroupNormalization(2)(conv(4)(image) + clock[:, None, None, :])
    return keras.Model([image, time], conv(2)(PixelAttention()(hidden)))


class Diffusion(keras.Model):
    def __init__(self):
        super().__init__()
        self.fast, self.slow, self.signal = denoiser(), denoiser(), tf.linspace(0.95, 0.1, 10)
        self.slow.set_weights(self.fast.get_weights())

    def train_step(self, clean):
        rows = tf.shape(clean)[0]
        times = tf.random.uniform((rows,), 0, 10, tf.int64)
        with tf.GradientTape() as tape:
            noise, signal = (
                tf.random.normal(tf.shape(clean)),
                tf.reshape(tf.gather(self.signal, times), (rows, 1, 1, 1)),
            )
            noisy = tf.sqrt(signal) * clean + tf.sqrt(1 - signal) * noise
            loss = self.loss(noise, self.fast([noisy, times], training=True))
        descend(self.optimizer, tape, loss, self.fast)
        follow(self.slow.weights, self.fast.weights)
        return {"loss": loss}


@case
def pattern_ddpm():
    """As keras-io's generative/ddpm: a random time for each row, and an averaged network that a callback samples."""
    model, samples = Diffusion(), []

    def sample(epoch, logs):
        samples.append(model.slow.predict([tf.random.normal((3, *PICTURE)), np.full(3, epoch)], verbose=0))

    options = {
        "loss": keras.losses.MeanSquaredError(),
        "callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=sample)],
    }
    return {**train(model, stream(pictures(), drop_remainder=True), **options), "samples": samples}


def spread(features):
    mean, variance = ops.moments(features, [1, 2], keepdims=True)
    return mean, ops.sqrt(variance + 0.01)


class Restyler(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = stack(PICTURE, conv(3, trainable=False)), stack((4, 4, 3), conv(2))
        self.style, self.content = keras.metrics.Mean(name="style"), keras.metrics.Mean(name="content")

    @property
    def metrics(self):
        return [self.style, self.content]

    def call(self, pair):
        style, content = map(self.encoder, pair)
        (new_mean, new_scale), (mean, scale) = spread(style), spread(content)
        target = new_mean + (content - mean) * new_scale / scale
        return {"image": self.decoder(target), "target": target, "style": style}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        squared, found = keras.losses.MeanSquaredError(), self.encoder(y_pred["image"])
        content, style = squared(y_pred["target"], found), sum(map(squared, spread(y_pred["style"]), spread(found)))
        self.content.update_state(content)
        self.style.update_state(style)
        return content + 3 * style


class PicturePairs(keras.utils.PyDataset):
    def __init__(self, count):
        super().__init__()
        self.pairs = [(pictures(BATCH), pictures(BATCH)) for _ in range(count)]

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return (self.pairs[index],)


@case
def pattern_adain():
    """As keras-io's generative/adain: outputs in a dict, and a compute_loss that calls a frozen net and tracks parts."""
    return train(Restyler(), PicturePairs(4), loss=None, validation_data=PicturePairs(2), validation_steps=2)
