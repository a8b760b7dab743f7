"""Tensor and sequence parallelism: plain slices of the weights, with explicit collectives over a backend's group."""
