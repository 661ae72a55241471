"""Models: the decoder, a description of each family, and the loader that builds one from a checkpoint."""
