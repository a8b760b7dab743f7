"""The files that hold weights: checkpoints and HDF5."""
