# `tflaunch up` reads this file from the current folder. Every key is optional, and a flag beats the file.

workers: 2

# name: ionosphere        # a name in use is refused; `tflaunch restart` continues that run
# seed: 1                 # by default drawn once and recorded
# cores: 4                # for each worker; by default an equal share
# gpus: [0, 1]            # or none; by default all
# local_python: .venv/bin/python          # for this machine's workers; by default the active environment
# raw: false              # true only sets TF_CONFIG, supervises and restarts

# input: slice            # shard or own, for a script that reads only a worker's part of the data
# guard: true             # check that the workers have the same batches and weights
# gradient_check: true    # check that the model computes the same on a divided batch
# local_batchnorm: false  # true is faster, and not exact
# allow_untested_keras: false
# collectives: auto       # how GPUs exchange: nccl, ring, or NCCL where a trial of it passes
# shares: even            # each worker's part of a batch: auto goes by their speed, and 3,1 fixes them
# compress: none          # bf16 halves the gradients on a slow link, and is not exact

# env:                    # set for every worker
#   TF_FOLDER: output     # where the example workloads write

# recovery:
#   max_restarts: 5       # in all; by default any number, while they make progress
#   min_workers: 2        # go on with this few when hosts are lost
#   hang_timeout: 5m      # by default from the step time, and at least 60s

# checkpoint:
#   every: 30s            # or 100steps, or epoch; by default chosen from the measured cost of a checkpoint
#   keep: 3               # older ones are deleted
#   dir: checkpoints      # relative to this file, with a subfolder per run; by default inside the run's folder

# hosts:                  # machines that you can ssh to without a prompt; check them with `tflaunch doctor`
#   - localhost
#   - alice@gpu1.lab:2222
#   - gpu[02-04]
#   - {host: gpu5, address: 10.0.0.5, workers: 2, gpus: [0, 1], python: /opt/venv/bin/python}
#   - {host: gpu6, spare: true}
# ssh: {config: ./ssh_config, options: {ConnectTimeout: 10}}
# setup: auto             # give each host this machine's TensorFlow and Keras, and your requirements.txt
# python: python3         # on remote hosts; without `setup`, one that has TensorFlow
# include: [data/]        # send these too, though ignored or outside the project folder
# workdir: ~/tflaunch     # on remote hosts
# ports: 20000-20100      # for a firewall between the hosts

# slurm:                  # in place of hosts: submit with sbatch
#   partition: gpu
#   nodes: 2
#   time: "04:00:00"      # the run requeues itself before the limit
#   options: {account: ml, gpus-per-node: 1}

# kubernetes:             # in place of hosts: apply a Job with kubectl
#   image: registry.example/train:1       # holds tflaunch and your code
#   volume_claim: checkpoints             # ReadWriteMany
#   namespace: ml
#   memory: 8Gi
#   gpus: 1
#   tolerations: [nvidia.com/gpu:NoSchedule]    # taints, or entries as in a pod
#   runtime_class: nvidia
