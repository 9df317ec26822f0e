"""Many ordinary uses of Keras in one script. `cases.py OUT [NAME ...]` saves each one's results under OUT."""

import contextlib
import itertools
import os
import sys
import tempfile
import warnings

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops

warnings.simplefilter("ignore")
CASES, FITS = {}, itertools.count()
ROWS, BATCH = 75, 16  # the last batch has 11 rows, and 4 epochs make 20 steps


def case(function, name=None):
    CASES[name or function.__name__] = function
    return function


def variants(**table):
    return lambda function: [case(lambda v=v: function(v), f"{function.__name__}_{name}") for name, v in table.items()]


def data(rows=ROWS, shape=(5,)):
    x = np.random.normal(size=(rows, *shape)).astype("float32")
    return x, (x.reshape(rows, -1)[:, :1] + 0.3 * np.random.normal(size=(rows, 1))).astype("float32")


def tokens(rows=ROWS):
    x = np.random.randint(1, 20, (rows, 7))
    x[np.arange(7) >= np.random.randint(1, 8, (rows, 1))] = 0
    return x, np.random.normal(size=(rows, 7, 1)).astype("float32")


def net(*middle, shape=(5,), outputs=1):
    return keras.Sequential([keras.Input(shape), *(middle or [layers.Dense(8, "tanh")]), layers.Dense(outputs)])


def sgd(**options):
    return keras.optimizers.SGD(0.05, momentum=0.5, **options)


class KillOnce(keras.callbacks.Callback):
    """Ends rank 1 in the middle of this fit's last epoch but one."""

    def __init__(self, number):
        super().__init__()
        self.marker = f"killed-{number}"

    def on_epoch_begin(self, epoch, logs=None):
        self.due = epoch >= min(3, self.params["epochs"] - 2)

    def on_train_batch_end(self, batch, logs=None):
        if self.due and batch >= 4 and os.environ["TFLAUNCH_RANK"] == "1" and not os.path.exists(self.marker):
            open(self.marker, "w").close()
            os._exit(9)


def train(model, *given, optimizer=None, loss="mse", compile=None, **options):
    if not model.compiled:
        model.compile(optimizer or sgd(), loss, **(compile or {}))
    given = given or data()
    sized = {"batch_size": BATCH} if len(given) > 1 or isinstance(given[0], np.ndarray) else {}
    if os.environ.get("KILL_EACH_FIT"):
        options["callbacks"] = [*options.get("callbacks", []), KillOnce(next(FITS))]
    history = model.fit(*given, **{"epochs": 4, "verbose": 0, **sized, **options})
    return {"weights": model.get_weights(), "history": history.history}


def batches(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(100).batch(BATCH)


def records(x, y, files=3):
    folder = tempfile.mkdtemp(dir=".")
    paths = [os.path.join(folder, f"{n}.tfrecord") for n in range(files)]
    for n, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for row in np.hstack([x, y])[n::files]:
                writer.write(row.tobytes())

    def parse(record):
        row = tf.reshape(tf.io.decode_raw(record, tf.float32), [6])
        return row[:5], row[5:]

    return (
        tf.data.Dataset.from_tensor_slices(paths).interleave(tf.data.TFRecordDataset, num_parallel_calls=2).map(parse)
    )


# Inputs


@case
def arrays():
    (x, y), model, seen = data(), net(), []
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(logs["loss"]))
    result = train(model, x, y, validation_split=0.1, callbacks=[record], compile={"metrics": ["mae"]}, epochs=5)
    return result, seen, model.evaluate(x, y, verbose=0), model.predict(x, batch_size=7, verbose=0)


@case
def fewer_rows_than_workers():
    return train(
        net(layers.Dense(4, use_bias=False), layers.BatchNormalization()), *data(17), epochs=10, validation_data=data(1)
    )


@case
def data_frames():
    x, y = data()
    return train(net(), pd.DataFrame(x), pd.Series(y[:, 0]), validation_data=data(9))


@case
def nested_inputs_and_outputs():
    (a, y), (b, _) = data(), data(shape=(3,))
    inputs = {"a": keras.Input((5,), name="a"), "b": keras.Input((3,), name="b")}
    hidden = layers.Dense(6, "tanh")(layers.concatenate([inputs["a"], inputs["b"]]))
    model = keras.Model(inputs, {"p": layers.Dense(1, name="p")(hidden), "q": layers.Dense(3, name="q")(hidden)})
    model.compile(sgd(), {"p": "mse", "q": "huber"}, loss_weights={"p": 1.0, "q": 0.3}, metrics={"p": ["mae"]})
    return train(model, {"a": a, "b": b}, {"p": y, "q": b}), model.predict({"a": a, "b": b}, verbose=0)


@case
def dataset():
    return train(net(), batches(*data()).prefetch(2), validation_data=batches(*data(21)))


@case
def dataset_from_files():
    rows, model = records(*data()), net()
    return train(model, rows.shuffle(50).batch(BATCH)), model.predict(rows.batch(8), verbose=0)


@case
def dataset_repeated():
    return train(
        net(),
        batches(*data()).repeat(),
        steps_per_epoch=7,
        validation_data=batches(*data()).repeat(),
        validation_steps=2,
    )


@case
def dataset_of_unknown_length():
    return train(net(), batches(*data(120)).unbatch().filter(lambda x, y: x[0] > -0.5).batch(BATCH))


@case
def dataset_padded():
    x, y = tokens()
    rows = tf.data.Dataset.from_tensor_slices((x, y[:, 0])).map(lambda x, y: (x[x > 0], y))
    model = net(layers.Embedding(20, 4, mask_zero=True), layers.GlobalAveragePooling1D(), shape=(None,))
    return train(model, rows.padded_batch(6), epochs=2)


@case
def dataset_augmented():
    return train(net(), batches(*data()).map(lambda x, y: (x + tf.random.normal(tf.shape(x), stddev=0.1), y)))


class Shuffling(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.x, self.y = data()
        self.order = np.arange(ROWS)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.order = np.random.permutation(ROWS)


@variants(plain={}, threads={"workers": 2})
def py_dataset(options):
    return train(net(), Shuffling(**options), shuffle=False, validation_data=data(5))


@case
def generator():
    x, y = data()
    endless = ((x[n % 60 : n % 60 + 9], y[n % 60 : n % 60 + 9]) for n in range(0, 10**6, 9))
    return train(net(), endless, steps_per_epoch=6)


@case
def sparse_input():
    x, y = data()
    model = keras.Sequential([keras.Input((5,), sparse=True), layers.Dense(4, "tanh"), layers.Dense(1)])
    return train(model, tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(x * (x > 0)), y)).batch(BATCH))


@case
def text_with_adapt():
    x, y = tokens()
    text = tf.constant([" ".join(f"w{token}" for token in row if token) for row in x])
    vectorize = layers.TextVectorization(output_sequence_length=7)
    vectorize.adapt(text)
    model = keras.Sequential([vectorize, layers.Embedding(30, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    return train(model, text, y[:, 0])


@case
def on_batch():
    (x, y), model = data(), net(layers.Dense(8, "tanh"), layers.Dropout(0.2))
    model.compile(sgd(), "mse", metrics=["mae"])
    logs = [model.train_on_batch(x[n : n + 1 + n % 7], y[n : n + 1 + n % 7]) for n in range(20)]
    return logs, model.get_weights(), model.test_on_batch(x[:5], y[:5]), model.predict_on_batch(x[:5])


# Losses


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


# Optimizers


@variants(
    clipnorm=lambda: sgd(clipnorm=0.1),
    global_clipnorm=lambda: sgd(global_clipnorm=0.1),
    clipvalue=lambda: sgd(clipvalue=0.03),
    weight_decay=lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1),
    ema=lambda: sgd(use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=7),
    schedule=lambda: keras.optimizers.RMSprop(keras.optimizers.schedules.CosineDecay(0.01, 20)),
    accumulation=lambda: sgd(gradient_accumulation_steps=3, clipnorm=0.5),
    loss_scale=lambda: keras.optimizers.LossScaleOptimizer(sgd(clipnorm=0.3), dynamic_growth_steps=4),
)
def optimizer(make):
    return train(net(), optimizer=make())


@variants(adam=lambda: keras.optimizers.Adam(0.01, clipnorm=0.05), adagrad=lambda: keras.optimizers.Adagrad(0.1))
def embedding(make):
    return train(net(layers.Embedding(20, 4), shape=(7,)), *tokens(), optimizer=make())


@variants(steps_per_execution={"steps_per_execution": 3}, eagerly={"run_eagerly": True}, xla={"jit_compile": True})
def compiled(options):
    return train(
        net(layers.Dense(8, use_bias=False), layers.BatchNormalization()), compile=options, validation_data=data(40)
    )


@case
def xla_with_dropout():
    """XLA draws other random values than TensorFlow's own kernels do, so it must run for each new shape too."""
    model = net(layers.Dense(8, "tanh"), layers.Dropout(0.3))
    return train(model, *data(75), compile={"jit_compile": True}), train(model, *data(71)), train(model, *data(69))


@case
def large_layers():
    """Their gradients travel in several buckets."""
    return train(net(*(layers.Dense(600, "tanh") for _ in range(3))), optimizer=keras.optimizers.SGD(0.002))


# Layers


@case
def batch_norm():
    x, y = data(shape=(6, 6, 2))
    middle = (
        layers.Conv2D(3, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.Activation("tanh"),
        layers.Flatten(),
    )
    return train(net(*middle, shape=(6, 6, 2)), x + 3, y, optimizer=keras.optimizers.SGD(0.02))


@case
def batch_norm_masked():
    return train(net(layers.Embedding(20, 4, mask_zero=True), layers.BatchNormalization(), shape=(7,)), *tokens())


@variants(
    plain=lambda: [layers.Dropout(0.3), layers.Dropout(0.2, noise_shape=(1, 4, 1))],
    others=lambda: [
        layers.SpatialDropout1D(0.3),
        layers.GaussianDropout(0.2),
        layers.GaussianNoise(0.2),
        layers.AlphaDropout(0.2),
    ],
    recurrent=lambda: [layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2, return_sequences=True)],
)
def dropout(make):
    return train(net(layers.Dense(4, "tanh"), *make(), layers.Flatten(), shape=(4, 3)), *data(shape=(4, 3)))


@case
def attention():
    inputs = keras.Input((4, 3))
    mixed = layers.LayerNormalization()(inputs + layers.MultiHeadAttention(2, 3, dropout=0.3)(inputs, inputs))
    return train(keras.Model(inputs, layers.Dense(1)(layers.Flatten()(mixed))), *data(shape=(4, 3)))


@case
def augmentation():
    changes = layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.1), layers.RandomCrop(5, 5)
    return train(net(*changes, layers.Flatten(), layers.Dense(3, "tanh"), shape=(6, 6, 1)), *data(shape=(6, 6, 1)))


class NoisyWeights(layers.Layer):
    """Its noise has as many rows as a worker's part of the batch, and must not be cut."""

    def build(self, shape):
        self.kernel = self.add_weight(shape=(8, 3))

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(2)

    def call(self, x):
        return x @ (self.kernel + 0.1 * keras.random.normal((8, 3), seed=self.seeds))


@case
def noise_that_is_not_per_row():
    return train(net(layers.Dense(8, "tanh"), NoisyWeights()))


@case
def frozen_then_tuned():
    (x, y), scale = data(), layers.Normalization()
    scale.adapt(x)
    base = keras.Sequential([layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Activation("tanh")])
    base.trainable = False
    model = net(scale, base)
    first = train(model, x, y, epochs=2)
    base.trainable = True
    model.compile(sgd(), "mse")
    return first, train(model, x, y, epochs=4, initial_epoch=2)


@case
def frozen_by_a_callback():
    model = net()

    def freeze(epoch, logs):
        if epoch == 1:
            model.layers[0].trainable = False
            model.make_train_function(force=True)

    return train(model, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=freeze)])


class Lazy(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.drop, self.out = layers.Dense(8, "tanh"), layers.Dropout(0.2), layers.Dense(1)

    def call(self, x, training=False):
        return self.out(self.drop(self.hidden(x), training=training))


@case
def subclassed():
    return train(Lazy()), np.random.rand(), keras.initializers.RandomNormal()((2,)).numpy()


@case
def augmentation_in_the_dataset():
    flip = layers.RandomFlip()
    images = batches(*data(shape=(4, 4, 1))).map(lambda x, y: (flip(x), y))
    return train(net(layers.Flatten(), layers.Dense(3, "tanh"), shape=(4, 4, 1)), images)


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.generator = tf.random.Generator.from_seed(1)

    def call(self, x):
        noise = self.generator.normal(tf.shape(x)) + keras.random.beta(ops.shape(x), 2.0, 2.0)
        return x + 0.1 * (noise + ops.cast(keras.random.categorical(ops.zeros_like(x), 1), "float32"))

    def compute_output_shape(self, shape):
        return shape


@case
def other_sources_of_noise():
    return train(net(layers.Dense(4, "tanh"), Sampling()))


@case
def masked_mean_by_hand():
    def loss(y_true, y_pred):
        present = ops.cast(y_true > 0, "float32")
        return ops.sum(present * ops.square(y_true - y_pred)) / ops.sum(present)

    return train(net(layers.Embedding(20, 4), shape=(7,)), *tokens(), loss=loss)


# Lookups


class Lookups(layers.Layer):
    """`use(table, ids, steps)` looks things up in one table. `steps` counts along a row."""

    def __init__(self, use):
        super().__init__()
        self.use, self.table = use, layers.Embedding(20, 4)
        self.table.build()

    def call(self, ids):
        return ops.tanh(self.use(self.table, ids, ops.arange(ops.shape(ids)[1])))

    def compute_output_shape(self, shape):
        return (*shape, self.table.output_dim)


def distinct(table, ids, steps):
    found, places = tf.unique(tf.reshape(ids, [-1]))
    return tf.gather(table(found), tf.reshape(places, tf.shape(ids)))


LOOKUPS = {
    "per_row": lambda table, ids, steps: table(ids),
    "shared": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + table(steps),
    "both": lambda table, ids, steps: table(steps[None]) + table(ids) * (1 + table(steps + 3)) - table(ids // 2),
    "relative": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + ops.sum(table(abs(steps[:, None] - steps)), 1),
    "broadcast": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + table(ops.broadcast_to(steps, ops.shape(ids))),
    "equal_rows": lambda table, ids, steps: ops.one_hot(ids % 4, 4) + table(ids[:, :1] * 0),
    "variable": lambda table, ids, steps: ops.take(table.embeddings, ids, 0) + tf.gather(table.embeddings.value, steps),
    "tied": lambda table, ids, steps: ops.one_hot(ids, 20) @ table.embeddings + table(steps),
    "distinct": distinct,
}


def looking_up(*names, cls=keras.Model, width=1):
    ids = keras.Input((None,), dtype="int32")
    found = ops.concatenate([Lookups(LOOKUPS[name])(ids) for name in names], -1)
    return cls(ids, layers.Dense(width)(layers.GlobalAveragePooling1D()(found)))


def sentences(rows=ROWS, length=7):
    return np.random.randint(0, 20, (rows, length), "int32"), data(rows)[1]


def adam(**options):
    return keras.optimizers.Adam(0.01, epsilon=1e-5, **options)


@case
def lookups_of_every_kind():
    """There are as many positions as a worker has rows, and the last batch leaves a worker without any."""
    return train(looking_up(*LOOKUPS), *sentences(65, length=8), optimizer=adam())


@case
def lookups_of_varying_length():
    x, y = sentences()
    rows = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (x[: 1 + x[0] % 7], y))
    optimizer = keras.optimizers.RMSprop(0.003, clipnorm=0.05)
    return train(looking_up("both", "relative"), rows.padded_batch(4), optimizer=optimizer, epochs=2)


@variants(bare=BareStep, decorated=DecoratedStep)
def lookups_in_custom_step(cls):
    return train(looking_up("both", cls=cls), *sentences(), optimizer=adam())


@variants(xla={"jit_compile": True, "steps_per_execution": 2}, eagerly={"run_eagerly": True})
def lookups_compiled(options):
    return train(looking_up("both"), *sentences(), optimizer=adam(global_clipnorm=0.1), compile=options, epochs=2)


class Transformer(keras.Model):
    """It is built by its first step, and the gradient of its attention's key bias is all rounding."""

    def __init__(self):
        super().__init__()
        self.words, self.places = layers.Embedding(20, 4), layers.Embedding(7, 4)
        self.attention, self.out = layers.MultiHeadAttention(2, 2), layers.Dense(1)

    def call(self, ids):
        steps = self.words(ids) + self.places(tf.range(tf.shape(ids)[1]))
        return self.out(ops.mean(steps + self.attention(steps, steps), 1))


@case
def lookups_in_a_transformer():
    return train(Transformer(), *sentences(), optimizer=adam(), validation_data=sentences(9))


# Steps that cannot be cut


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


# Callbacks and strategies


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


def random_model(seed):
    """A property test: any of these models, at any batch size and row count."""
    pick = np.random.default_rng(seed)
    kinds = [
        lambda: layers.Dense(int(pick.integers(2, 9)), "tanh", kernel_regularizer=pick.choice([None, "l2"])),
        lambda: layers.Dropout(pick.uniform(0.1, 0.4)),
        lambda: layers.GaussianNoise(0.1),
        lambda: layers.LayerNormalization(),
        lambda: layers.BatchNormalization(epsilon=0.1),
    ]
    middle = [layers.Dense(6, "tanh"), *(kinds[n]() for n in pick.integers(0, len(kinds), pick.integers(1, 5)))]
    rows, batch = int(pick.integers(1, 90)), int(pick.integers(1, 30))
    weights = pick.random(rows) if pick.random() < 0.5 else None
    clipnorm = pick.choice([None, 0.5])
    if seed < 8:
        model, given, optimizer = net(*middle), data(rows), keras.optimizers.SGD(0.02, clipnorm=clipnorm)
    else:
        model = keras.Sequential([looking_up(*pick.choice(list(LOOKUPS), 3), width=4), *middle, layers.Dense(1)])
        given = sentences(rows, int(pick.integers(1, 9)))
        # A large epsilon keeps a gradient that is all rounding, as before BatchNormalization, from moving its weight.
        name = pick.choice(["Adam", "AdamW", "Nadam", "RMSprop", "Adagrad", "Adamax"])
        optimizer = getattr(keras.optimizers, name)(0.005, epsilon=0.01, clipnorm=clipnorm)
    return train(
        model,
        *given,
        optimizer=optimizer,
        batch_size=batch,
        sample_weight=weights,
        epochs=-(-20 // -(-rows // batch)),
    )


for number in range(14):
    case(lambda number=number: random_model(number), f"random_model_{number}")


def main(out, *names):
    os.makedirs(out, exist_ok=True)
    for name in names or CASES:
        print("case", name, flush=True)
        keras.backend.clear_session()
        keras.utils.set_random_seed(len(name))
        results = {str(path): np.asarray(value) for path, value in keras.tree.flatten_with_path(CASES[name]())}
        np.savez(os.path.join(out, f"{name}-{os.environ.get('TFLAUNCH_RANK', 0)}.npz"), **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
