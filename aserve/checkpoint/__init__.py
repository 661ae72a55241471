"""A checkpoint's folder: its config, its weight files and their quantization. Nothing here knows a family."""
