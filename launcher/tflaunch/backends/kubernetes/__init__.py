"""Running as a Kubernetes Job: its manifests, and a local watcher that keeps the run's journal and logs."""
