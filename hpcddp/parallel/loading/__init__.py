"""Building a model without its weights, and giving each rank its slices of them afterwards."""
