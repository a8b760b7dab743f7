"""Whether ranks that should hold the same bits do."""
