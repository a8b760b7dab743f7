"""Sample order, batches, array files and text."""
