"""Will training work on this allocation? `examination.examine` asks every question; docs/doctor.md lists them."""
