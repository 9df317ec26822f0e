"""The places that a run can be handed to: Slurm, Kubernetes, and a cluster that something else has started."""
