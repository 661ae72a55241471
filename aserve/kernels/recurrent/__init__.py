"""What all recurrent layers share: their state in the KV pool, the short convolution, and the walk over chunks."""
