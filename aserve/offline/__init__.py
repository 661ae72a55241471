"""Many requests at once, without a server: `LLM` and `aserve run-batch`."""
