"""The training step, the same for every layout and backend."""
