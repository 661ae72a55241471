"""From the images that a request names to what the engine takes."""
