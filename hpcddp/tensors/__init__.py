"""Tensors in nested batches, on the host, and spread over ranks."""
