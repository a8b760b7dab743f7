"""A run's folder, its lock and its result."""
