"""Models that turn a prompt into one vector: encoders, and decoders under a pooling head."""
