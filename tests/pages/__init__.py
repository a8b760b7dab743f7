"""Writes the manual's reference pages from the program itself. `make docs` runs it."""
