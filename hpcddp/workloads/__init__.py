"""The built-in workloads, and loading any workload by name or path."""
