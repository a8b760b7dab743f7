"""The checks, their diagnoses and their snapshots."""
