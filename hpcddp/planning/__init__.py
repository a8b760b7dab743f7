"""Which layouts a job can have, and the memory that each needs, from shapes alone."""
