"""Paged attention: one interface and its back ends."""
