"""The back end on FlashInfer's kernels, and the builds that it needs."""
