"""The training loops that a worker follows: `fit`, a script's own loop, a tracked loop, and tf-keras."""
