"""Scripts of our own that workers run."""
