"""Saving an engine's state once it has been checked, and restoring it."""
