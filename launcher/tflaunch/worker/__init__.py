"""What runs inside a worker. It needs only the standard library and TensorFlow."""
