"""Comparing snapshots offline, without torch."""
