"""Graph networks, whose tensors differ in their first dimension, in the patterns of public examples."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.common import BATCH, ROWS, case, data, net, train
from cases.patterns_common import CLASSES, descend, labelled, logits_loss, stack

NODES, GRAPHS = 90, 6


def citations():
    """Features, labels, and edges sorted by their first node, of which each node has at least one."""
    features, labels = labelled(NODES)
    starts = np.sort(np.r_[np.arange(NODES), np.random.randint(0, NODES, 110)])
    return tf.constant(features), labels, tf.constant(np.stack([starts, np.random.randint(0, NODES, 200)], 1))


def block(width):
    return stack((width,), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(4, "tanh"))


class Convolved(keras.Model):
    def __init__(self, features, edges):
        super().__init__()
        self.features, self.edges = features, edges
        self.first, self.send, self.merge, self.last = block(5), block(4), block(8), layers.Dense(CLASSES)

    def call(self, indices):
        states = self.first(self.features)
        heard = tf.math.unsorted_segment_mean(self.send(tf.gather(states, self.edges[:, 1])), self.edges[:, 0], NODES)
        states += tf.nn.l2_normalize(self.merge(tf.concat([states, heard], 1)), -1)
        return self.last(tf.gather(states, indices))


@case
def pattern_gnn_citations():
    """As keras-io's graph/gnn_citations: the batch is only indices, and batch norm and dropout see the whole graph."""
    features, labels, edges = citations()
    return train(Convolved(features, edges), np.arange(NODES), labels, loss=logits_loss(), validation_split=0.15)


class Attending(keras.Model):
    def __init__(self, features, edges):
        super().__init__()
        self.features, self.edges = features, edges
        self.first, self.rate, self.last = (
            net(outputs=4),
            stack((8,), layers.Dense(1, "tanh")),
            net(shape=(4,), outputs=CLASSES),
        )

    def call(self, graph):
        states, edges = self.first(graph[0]), graph[1]
        starts, ends = edges[:, 0], edges[:, 1]
        scores = tf.exp(self.rate(tf.reshape(tf.gather(states, edges), (tf.shape(edges)[0], 8))))[:, 0]
        totals = tf.math.unsorted_segment_sum(scores, starts, tf.reduce_max(starts) + 1)
        shares = scores / tf.repeat(totals, tf.math.bincount(tf.cast(starts, "int32")))
        heard = tf.math.unsorted_segment_sum(shares[:, None] * tf.gather(states, ends), starts, tf.shape(states)[0])
        return self.last(states + heard)

    def predict_step(self, indices):
        return tf.gather(self([self.features, self.edges]), indices)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            logits = self.predict_step(batch[0])
            loss = self.compiled_loss(batch[1], logits)
        descend(self.optimizer, tape, loss, self)
        self.compiled_metrics.update_state(batch[1], logits)
        return {metric.name: metric.result() for metric in self.metrics}


@case
def pattern_graph_attention():
    """As keras-io's graph/gat_node_classification: the step calls the model on the whole graph, then picks its rows."""
    features, labels, edges = citations()
    model = Attending(features, edges)
    results = train(model, np.arange(ROWS), labels[:ROWS], loss=logits_loss(), compile={"metrics": ["accuracy"]})
    return {**results, "others": model.predict(np.arange(ROWS, NODES), BATCH, verbose=0)}


class Molecules(keras.utils.PyDataset):
    """Each batch is one graph of unconnected parts, with `atoms` nodes and `bonds` edges to a part."""

    def __init__(self, atoms, bonds):
        super().__init__()
        self.batches = []
        for _ in range(4):
            pairs = np.random.randint(0, atoms, (GRAPHS, bonds, 2)) + atoms * np.arange(GRAPHS)[:, None, None]
            graph = {
                "atoms": data(GRAPHS * atoms, (3,))[0],
                "bonds": data(GRAPHS * bonds, (2,))[0],
                "pairs": pairs.reshape(-1, 2).astype("int32"),
                "owners": np.arange(GRAPHS, dtype="int32").repeat(atoms),
            }
            self.batches.append((graph, np.random.randint(0, 2, (GRAPHS, 1)).astype("float32")))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


class Messages(layers.Layer):
    def __init__(self, nodes):
        super().__init__()
        self.nodes, self.matrices, self.cell = nodes, stack((2,), layers.Dense(9, "tanh")), layers.GRUCell(3)
        self.cell.build((None, 3))

    def call(self, graph):
        states, pairs, matrices = graph["atoms"], graph["pairs"], ops.reshape(self.matrices(graph["bonds"]), (-1, 3, 3))
        for _ in range(2):
            sent = ops.squeeze(matrices @ ops.take(states, pairs[:, 1], axis=0)[:, :, None], -1)
            states, _ = self.cell(ops.segment_sum(sent, pairs[:, 0], self.nodes), states)
        return ops.segment_sum(states, graph["owners"], GRAPHS) * (GRAPHS / self.nodes)


@case
def pattern_message_passing():
    """As keras-io's graph/mpnn-molecular-graphs: atoms, bonds and labels each have a number of rows of their own."""
    kinds = {"atoms": ((3,), "float32"), "bonds": ((2,), "float32"), "pairs": ((2,), "int32"), "owners": ((), "int32")}
    inputs = {name: keras.Input(shape, dtype=dtype, name=name) for name, (shape, dtype) in kinds.items()}
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dropout(0.2)(Messages(GRAPHS * 4)(inputs))))
    optimizer = keras.optimizers.AdamW(0.003, epsilon=1e-3, global_clipnorm=0.5)
    return train(model, Molecules(4, 7), optimizer=optimizer, loss="binary_crossentropy", class_weight={0: 2, 1: 0.5})
