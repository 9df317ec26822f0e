"""The process that owns a run. It never imports TensorFlow."""
