"""Handing a run to Slurm, and keeping it going from one allocation to the next."""
