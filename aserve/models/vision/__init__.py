"""Vision towers and image processors. transformers provides both, and is asked for them only if a model has one."""
