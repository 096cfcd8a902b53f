"""Kernels for calls whose keys fit one tile: windows of an image, short sequences, attention to a prompt."""
