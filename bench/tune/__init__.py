"""Searches for the kernels' tile sizes."""
