"""Whether the reduced gradient is the mean of the ranks' own."""
