"""The reference check of a workload that has its own step, callbacks or state."""
