"""All that the worker changes in Python, NumPy, TensorFlow, Keras and ClearML. `registry` lists it."""
