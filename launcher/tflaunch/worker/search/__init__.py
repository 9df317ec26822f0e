"""`tflaunch tune` inside a worker: the chief hands out the trials of a tuner, and each searcher trains them alone."""
