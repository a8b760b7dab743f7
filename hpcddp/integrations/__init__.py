"""Slurm, Ray Train and TorchX."""
