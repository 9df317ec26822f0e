"""All that the worker changes in Python, NumPy, TensorFlow, Keras and the trackers. `registry` lists it."""
