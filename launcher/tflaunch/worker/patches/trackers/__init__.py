"""Experiment trackers. The chief records, and continues its records in later attempts. The others get stand-ins.

`adapter` says what each tracker must do, and `session` calls that at checkpoints and at the worker's end.
"""
