"""A run's folder as one HTML page that opens offline. No torch, no MPI, and no script in the page."""
