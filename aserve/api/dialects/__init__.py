"""One module for each API. Each parses a request into `GenerateInput`s, and serializes their output."""
