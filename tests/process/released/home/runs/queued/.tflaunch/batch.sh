#!/bin/sh
#SBATCH --job-name=tflaunch-queued
#SBATCH --signal=B:USR1@180
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --partition=gpu
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --chdir=/
#SBATCH --output=@FOLDER@/home/runs/queued/logs/supervisor.log
#SBATCH --open-mode=append
exec @PYTHON@ -m tflaunch.slurm @FOLDER@/home/runs/queued
