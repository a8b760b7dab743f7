"""Will training work on this allocation? `run.examine` asks every question; docs/troubleshooting.md lists them."""
