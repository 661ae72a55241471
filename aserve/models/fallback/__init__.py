"""A decoder without a file of its own: transformers' modules, with our paged attention behind their attention hook."""
