"""The `train` command's loop and what surrounds it."""
