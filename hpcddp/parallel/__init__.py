"""The ways of splitting a model over ranks."""
