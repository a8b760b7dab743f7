"""Checks on someone else's training loop."""
