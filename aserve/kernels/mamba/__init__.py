"""Mamba-2: the state-space layer of Nemotron-H and Granite 4."""
