"""Attention over the paged KV cache, and the writes into it."""
