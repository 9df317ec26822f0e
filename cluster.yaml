# `tflaunch up` reads this file from the current folder. Every key is optional, and a flag beats the file.

workers: 2

# name: ionosphere        # a name in use is refused; `tflaunch restart` continues that run

# env:                    # set for every worker
#   TF_FOLDER: output     # where the example workloads write

# recovery:
#   max_restarts: 5       # in all; by default any number, while they make progress
#   hang_timeout: 5m      # by default from the step time, and at least 60s

# checkpoint:
#   every: 30s            # or 100steps, or epoch; by default chosen from the measured cost of a checkpoint
#   keep: 3               # older ones are deleted
#   dir: checkpoints      # relative to this file, with a subfolder per run; by default inside the run's folder
