"""Run an unchanged Keras script on many workers. A script never has to import this package."""

__version__ = "0.1.0"
