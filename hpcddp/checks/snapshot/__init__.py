"""What each rank held, written to HDF5."""
