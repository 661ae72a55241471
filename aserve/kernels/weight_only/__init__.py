"""Products of 16-bit activations with weights that stay in 4 or 8 bits, and are widened in registers."""
