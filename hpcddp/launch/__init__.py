"""Who am I, where is rank 0, and how does the job end. Nothing here imports torch before the environment is set."""
