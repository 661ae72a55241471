"""Which request holds which pages of the KV pool, and which prefixes they keep."""
