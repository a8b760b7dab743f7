"""A run's options, and dataclass fields as flags."""
