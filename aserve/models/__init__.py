"""Checkpoints, and the description of each model family."""
