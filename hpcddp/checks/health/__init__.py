"""Whether a model is being trained as its author meant."""
