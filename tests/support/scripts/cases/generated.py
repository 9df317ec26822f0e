"""Models drawn from a seed."""

import keras
import numpy as np
from keras import layers

from cases.common import case, data, net, train
from cases.lookups import LOOKUPS, looking_up, sentences
from cases.mixed_rows import ADDED, MIXES, STEPS, Does, OwnStep, PairLoss, pair_loss


def mixing_rows(pick, middle):
    """A model and its loss, with layers that mix rows or add a loss that does, and perhaps a step or a loss that does."""
    for action in pick.choice([*MIXES.values(), *ADDED.values()], pick.integers(1, 3)):
        middle.insert(pick.integers(1, len(middle) + 1), Does(action))
    if pick.random() < 0.5:
        return OwnStep(net(*middle, outputs=3), pick.choice(list(STEPS.values()))), None
    return net(*middle), ["mse", PairLoss(), pair_loss][pick.integers(3)]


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
    loss = "mse"
    if seed >= 14:
        model, loss = mixing_rows(pick, middle)
        given, optimizer = data(rows), keras.optimizers.SGD(0.005, clipnorm=clipnorm or 2.0)
    elif seed < 8:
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
        loss=loss,
        batch_size=batch,
        sample_weight=weights,
        epochs=-(-20 // -(-rows // batch)),
    )


for number in range(30):
    case(lambda number=number: random_model(number), f"random_model_{number}")
