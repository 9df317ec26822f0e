"""Loops around a GradientTape, with no fit, in the patterns of public examples."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.common import BATCH, case, data, net
from cases.patterns_adversarial import CODE, critic, painter
from cases.patterns_common import (
    CLASSES,
    PICTURE,
    adam,
    conv,
    descend,
    follow,
    labelled,
    normalized,
    pictures,
    stack,
    stream,
)


def outcome(losses, *models):
    return {"weights": [model.get_weights() for model in models], "losses": np.array(losses)}


def world(state, push):
    """The next state and a reward."""
    state = (0.8 * np.roll(state, 1) + 0.3 * push + np.random.normal(0, 0.3, 5)).astype("float32")
    return state, np.float32(0.5 - np.mean(state**2))


def recall(memory):
    return [np.array(column) for column in zip(*(memory[i] for i in np.random.choice(len(memory), BATCH)), strict=True)]


@case
def pattern_dcgan_loop():
    """As TensorFlow's tutorial generative/dcgan: two tapes in a tf.function, and noise of a fixed batch size."""
    maker, judge, optimizers = painter(), critic(conv(3, strides=2), layers.Dropout(0.3)), (adam(), adam())
    loss_of = keras.losses.BinaryCrossentropy(from_logits=True)

    @tf.function
    def step(real):
        codes = tf.random.normal([BATCH, CODE])
        with tf.GradientTape() as maker_tape, tf.GradientTape() as judge_tape:
            on_real, on_fake = judge(real, training=True), judge(maker(codes, training=True), training=True)
            maker_loss = loss_of(tf.ones_like(on_fake), on_fake)
            judge_loss = loss_of(tf.ones_like(on_real), on_real) + loss_of(tf.zeros_like(on_fake), on_fake)
        descend(optimizers[0], maker_tape, maker_loss, maker)
        descend(optimizers[1], judge_tape, judge_loss, judge)
        return maker_loss, judge_loss

    given = stream(pictures())
    return outcome([step(real) for _ in range(3) for real in given], maker, judge)


@case
def pattern_style_transfer():
    """As keras-io's generative/neural_style_transfer: the variable is an image, and each of three rows has its own role."""
    extractor, (content, style) = stack(PICTURE, conv(3)), np.split(pictures(2), 2)
    canvas, losses = tf.Variable(content), []
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.5, 5, 0.9))

    def gram(features):
        flat = tf.reshape(tf.transpose(features, (2, 0, 1)), (3, -1))
        return flat @ tf.transpose(flat) / 16

    @tf.function
    def measure(canvas, content, style):
        with tf.GradientTape() as tape:
            seen = extractor(tf.concat([content, style, canvas], 0))
            loss = tf.reduce_mean((seen[2] - seen[0]) ** 2) + tf.reduce_sum((gram(seen[2]) - gram(seen[1])) ** 2)
            loss += 0.01 * tf.reduce_sum((canvas[:, 1:] - canvas[:, :-1]) ** 2)
        return loss, tape.gradient(loss, canvas)

    for _ in range(12):
        loss, slope = measure(canvas, content, style)
        optimizer.apply_gradients([(slope, canvas)])
        losses.append(loss)
    return {"weights": canvas.numpy(), "losses": np.array(losses)}


@case
def pattern_reptile():
    """As keras-io's vision/reptile: a new dataset for each task, a loss left as a vector, and weights pulled back."""
    model, optimizer, losses = (
        stack((5,), *normalized(6), layers.Dense(CLASSES, "softmax")),
        keras.optimizers.SGD(0.01),
        [],
    )
    model.compile()
    for share in (0.6, 0.4, 0.2):
        before = model.get_weights()
        for x, y in stream(labelled(15), 10).repeat(2):
            with tf.GradientTape() as tape:
                each = keras.losses.sparse_categorical_crossentropy(y, model(x))
            descend(optimizer, tape, each, model)
            losses.append(np.mean(each))
        model.set_weights([old + share * (new - old) for old, new in zip(before, model.get_weights(), strict=True)])
    return {**outcome(losses, model), "predicted": model.predict(data(3)[0], verbose=0)}


@case
def pattern_deep_q():
    """As keras-io's rl/deep_q_network_breakout: batches drawn from a memory by NumPy, and goals from a second net's predict."""
    model, target, optimizer = net(outputs=2), net(outputs=2), adam(clipnorm=1.0)
    state, memory, losses = np.zeros(5, "float32"), [], []
    for frame in range(1, 45):
        action = np.random.randint(2) if np.random.rand() < 0.5 else int(ops.argmax(model(state[None])[0]))
        memory.append((state, action, *world(state, 2 * action - 1)))
        state = memory[-1][2]
        if frame > 20 and frame % 2 == 0:
            states, actions, reached, rewards = recall(memory)
            goals = rewards + 0.9 * ops.amax(target.predict(reached, verbose=0), axis=1)
            with tf.GradientTape() as tape:
                losses.append(keras.losses.Huber()(goals, ops.sum(model(states) * ops.one_hot(actions, 2), axis=1)))
            descend(optimizer, tape, losses[-1], model)
        if frame % 15 == 0:
            target.set_weights(model.get_weights())
    return outcome(losses, model, target)


@case
def pattern_actor_critic():
    """As keras-io's rl/actor_critic_cartpole: one tape over a whole episode of single rows, with actions drawn by NumPy."""
    inputs, optimizer, losses = keras.Input((5,)), adam(), []
    shared = layers.Dense(6, "tanh")(inputs)
    model = keras.Model(inputs, [layers.Dense(2, "softmax")(shared), layers.Dense(1)(shared)])
    for episode in range(10):
        state, moves, rewards, loss = data(1)[0][0], [], [], 0
        with tf.GradientTape() as tape:
            for _ in range(3 + episode % 3):
                chances, value = model(ops.expand_dims(state, 0))
                action = np.random.choice(2, p=np.squeeze(chances))
                state, reward = world(state, 2 * action - 1)
                moves.append((ops.log(chances[0, action]), value[0]))
                rewards.append(reward)
            for (log_chance, value), gain in zip(moves, np.cumsum(rewards[::-1])[::-1], strict=True):
                loss += (keras.losses.Huber()(gain[None], value) - log_chance * (gain - value[0])) / len(moves)
        descend(optimizer, tape, loss, model)
        losses.append(loss)
    return outcome(losses, model)


def valuer():
    state, action = keras.Input((5,)), keras.Input((1,))
    return keras.Model([state, action], net(shape=(6,))(layers.concatenate([state, action])))


@case
def pattern_ddpg():
    """As keras-io's rl/ddpg_pendulum: a tf.function with two updates, and another that moves the target nets."""
    actor, slow_actor = (stack((5,), layers.Dense(6, "tanh"), layers.Dense(1, "tanh")) for _ in range(2))
    judge, slow_judge, optimizers = valuer(), valuer(), (adam(), adam())
    trail = tf.function(lambda: follow(slow_actor.variables + slow_judge.variables, actor.variables + judge.variables))

    @tf.function
    def learn(states, actions, reached, rewards):
        with tf.GradientTape() as tape:
            goals = rewards[:, None] + 0.9 * slow_judge([reached, slow_actor(reached, training=True)], training=True)
            judge_loss = tf.reduce_mean(tf.square(judge([states, actions], training=True) - goals))
        descend(optimizers[0], tape, judge_loss, judge)
        with tf.GradientTape() as tape:
            actor_loss = -tf.reduce_mean(judge([states, actor(states, training=True)], training=True))
        descend(optimizers[1], tape, actor_loss, actor)
        return judge_loss, actor_loss

    state, memory, losses = data(1)[0][0], [], []
    for _ in range(12):
        action = (actor(state[None]).numpy()[0] + np.random.normal(0, 0.2)).astype("float32")
        memory.append((state, action, *world(state, action)))
        state = memory[-1][2]
        losses.append(learn(*map(tf.convert_to_tensor, recall(memory))))
        trail()
    return outcome(losses, actor, judge, slow_actor, slow_judge)
