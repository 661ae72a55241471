"""Gated DeltaNet: the linear attention of Qwen3.5, whose state has a fixed size however long the context."""
