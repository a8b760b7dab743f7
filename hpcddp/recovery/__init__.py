"""Checkpoints, stop requests and the stall watchdog."""
