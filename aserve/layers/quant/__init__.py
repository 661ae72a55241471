"""Weight formats: how a matrix is held, loaded and multiplied."""
