#!/usr/bin/env bash
# For sites where jobs may not submit jobs: `qcflow run` on one node, which requeues itself until it is done.
#     sbatch one-node.sbatch molecules.csv -o runs/demo
# The arguments go to `qcflow run`, which sizes its workers to the allocation. qcflow must be on the PATH.
# Several such jobs may share a project. For GPUs, submit with --gres=gpu:N and pass --device gpu.

#SBATCH --job-name=qcflow
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=3G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# In the background, since the shell handles a signal only while it waits.
qcflow run "$@" &
run_pid=$!

# Slurm does not requeue a job that runs out of time.
trap 'kill "$run_pid"; wait "$run_pid"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
# On cancellation or pre-emption, wait until the table is saved.
trap 'kill "$run_pid"; wait "$run_pid"; exit' TERM
wait "$run_pid"
