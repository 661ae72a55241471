"""The requests that end in vectors or scores instead of text."""
