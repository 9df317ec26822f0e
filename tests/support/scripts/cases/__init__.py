"""Ordinary uses of Keras, by subject. Each function under `@case` or `@variants` returns all that must be exact."""
