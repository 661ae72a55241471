"""Which requests run next, and where their KV lives. Nothing here imports torch."""
