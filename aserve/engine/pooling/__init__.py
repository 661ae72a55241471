"""Runs models that pool: a step ends in vectors, where that of a generating model ends in tokens."""
