"""Knowing a training call by all that decides its result.

After a failure the script starts again, and may skip work, so the order of its calls does not identify them. `call`
describes one, `matching` finds its checkpoint, and `agreement` checks that all workers have made the same one.
"""
