"""Devices and their process groups. Choosing one imports no torch; each backend's own file does."""
