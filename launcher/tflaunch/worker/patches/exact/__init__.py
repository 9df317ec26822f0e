"""The corrections that make Keras 3 give the single-process answer on N workers, one file each.

Keras is kept from seeing the strategy, so that all it does outside a step is what one process does. Inside a step,
each worker computes on its own rows of the batch as if they were the whole (see `step.cut`), and the corrections join the
results through the strategy's collectives.
"""
