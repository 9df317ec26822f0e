"""Feeding batches to a step, cutting them by rows, and running it."""
