"""The Python interface, which `tflaunch` gives its names of, and which the commands call."""
