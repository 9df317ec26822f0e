"""`tflaunch sweep`: a grid of settings, each point of which is an ordinary run."""
