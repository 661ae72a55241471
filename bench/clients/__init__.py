"""Runs agent frameworks against a server on loopback."""
