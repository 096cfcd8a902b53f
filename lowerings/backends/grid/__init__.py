"""Kernels for masks over a grid of positions, as of an image or a video: neighbourhoods, windows, sliding tiles."""
