"""Unattended runs on Slurm: a controller job, and the worker jobs that it submits."""
